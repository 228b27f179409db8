import random

import pytest

from oneflow_face.config.json_file import saved_text
from oneflow_face.config.load import load_settings
from oneflow_face.config.secrets import MLFLOW_VARIABLES, WANDB_KEY, WANDB_VARIABLES
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.launch.spec import JobSpec

KEY = "hunter22" * 5


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in (*MLFLOW_VARIABLES, *WANDB_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def theirs(flat):
    """Write a file over a base.py that has arcface_torch's placeholders."""
    flat(
        "base",
        margin_list=(1.0, 0.5, 0.0),
        wandb_key="X" * 40,
        suffix_run_name=None,
        using_wandb=False,
        wandb_entity="entity",
        wandb_project="project",
        wandb_log_all=True,
        save_artifacts=False,
        wandb_resume=False,
    )
    return lambda **values: flat("wf4m_r50", rec="/faces", **values)


@pytest.mark.parametrize(
    ("values", "words", "project"),
    [
        ({}, [], None),
        ({"wandb_project": "mine"}, [], None),
        ({"wandb_project": "mine", "lr_schedule": "step"}, [], None),
        ({"wandb_project": "mine", "using_wandb": True}, [], "mine"),
        ({"wandb_project": "mine"}, ["using_wandb=True"], "mine"),
        ({"wandb_project": None, "using_wandb": True}, [], "oneflow-face"),
        ({"using_wandb": True}, ["using_wandb=False"], None),
        ({"using_wandb": True}, ["wandb_project=None"], None),
        ({}, ["wandb_project=mine"], "mine"),
        ({}, ["wandb_project=mine", "using_wandb=False"], None),
    ],
)
def test_placeholders_never_turn_wandb_on_and_are_never_used(theirs, values, words, project):
    settings = load_settings(theirs(**values), words)
    assert (settings.wandb_project, settings.wandb_entity) == (project, None)
    assert not settings.secrets()


def test_only_their_files_need_the_switch(flat, caplog):
    assert load_settings(flat(wandb_project="mine")).wandb_project == "mine"
    path = flat(wandb_project="mine", margin_list=(1.0, 0.5, 0.0), rec="/faces")
    assert load_settings(path).wandb_project is None
    assert "wandb_project: using_wandb is off" in caplog.text


def test_keys_without_effect_are_named(theirs, caplog):
    load_settings(theirs(using_wandb=True, notes="a"), ["mlflow_experiment=faces"])
    unused = caplog.text.partition("have no effect")[2]
    keys = "wandb_key wandb_entity notes suffix_run_name wandb_log_all save_artifacts wandb_resume"
    assert all(key in unused for key in [*keys.split(), "mlflow_experiment"])
    assert "wandb_project" not in unused


def test_a_files_key_is_used_and_never_saved(theirs, caplog):
    settings = load_settings(theirs(using_wandb=True, wandb_key=KEY, wandb_entity="team"))
    assert settings.wandb_entity == "team"
    assert settings.with_nodes(2).changed(lr=0.5).secrets() == {WANDB_KEY: KEY}
    sent = JobSpec(load_settings, settings).to_json()
    assert "hunter" not in saved_text(settings) + repr(settings) + sent + caplog.text
    assert f"set {WANDB_KEY} instead" in caplog.text
    assert not load_settings(theirs(wandb_key=KEY)).secrets()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, [f"wandb_key={KEY}"]),
        ({}, ["wandb_project=mine", "--wandb-key", "hunter2"]),
        ({}, [f"wandb_api_key={KEY}"]),
        ({"wandb_key": (KEY,)}, []),
        ({"mlflow_uri": "http://me:hunter2@127.0.0.1"}, []),
        ({}, ["mlflow_uri=https://hunter2@127.0.0.1"]),
        ({}, ["mlflow_uri=https://127.0.0.1/?token=hunter2"]),
        ({}, ["mlflow_uri=http://me:hunter2"]),
    ],
)
def test_a_misplaced_secret_is_refused_and_not_quoted(flat, caplog, values, words):
    with pytest.raises(UserError, match=r"wandb_key|mlflow_uri") as refusal:
        load_settings(flat(**values), words)
    assert "hunter" not in str(refusal.value) + caplog.text


def test_only_the_variables_of_a_tracker_that_is_on_travel_to_the_ranks(monkeypatch):
    wandb = {WANDB_KEY: KEY, "WANDB_MODE": "offline"}
    mlflow = {"MLFLOW_TRACKING_TOKEN": "hunter2"}
    for name, value in (wandb | mlflow).items():
        monkeypatch.setenv(name, value)
    assert Settings().secrets() == {}
    assert Settings(wandb_project="mine").secrets() == wandb
    assert Settings(mlflow_uri="http://[::1]:5000/mlflow/").secrets() == mlflow


@pytest.mark.parametrize(
    "uri",
    ["127.0.0.1:5000", "mlruns", "sqlite:///a.db", "http://", "http://a:99999", "http://a..b"],
)
def test_only_a_servers_address_is_an_mlflow_uri(uri):
    with pytest.raises(UserError, match="http://HOST:PORT"):
        load_settings("base", {"mlflow_uri": uri})


def test_no_login_gets_into_the_settings_however_it_is_spelt():
    rng = random.Random(0)
    for _ in range(200):
        password = "hunter" + "".join(rng.choices("ab1:@/?#&=%+ é[]", k=rng.randrange(8)))
        with pytest.raises(UserError, match="MLFLOW_TRACKING_PASSWORD") as refusal:
            Settings.checked({"mlflow_uri": f"http://me:{password}@127.0.0.1"})
        assert "hunter" not in str(refusal.value)
