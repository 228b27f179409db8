import pytest

from oneflow_face.config.foreign_names import FOREIGN_NAMES
from oneflow_face.config.json_file import saved_text
from oneflow_face.config.keys import FIELDS, is_known
from oneflow_face.config.load import load_settings
from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.schedule import Schedule


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("learning_rate", "lr"),
        ("--Learning-Rate", "lr"),
        ("learnig_rate", "lr"),
        ("epochs", "num_epoch"),
        ("max_grad_norm", "clip_grad_norm"),
        ("output_dir", "output"),
        ("sample_rat", "sample_rate"),
    ],
)
def test_another_trainers_name_suggests_ours(typed, ours):
    with pytest.raises(UserError, match=rf"Did you mean {ours}\?"):
        load_settings("base", [f"{typed}=1"])


def test_foreign_names_lead_from_unknown_keys_to_known_ones():
    assert not list(filter(is_known, FOREIGN_NAMES))
    assert set(FOREIGN_NAMES.values()) <= set(FIELDS)


def test_a_missing_file_that_becomes_a_preset_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    preset = load_settings("ms1mv3_r50")
    assert not caplog.messages
    assert load_settings("configs/ms1mv3_r50.py") == preset
    (line,) = caplog.messages
    assert "no configs/ms1mv3_r50.py here, so the built-in preset ms1mv3_r50" in line


@pytest.mark.parametrize("words", [[], ["resume=True"], ["overwrite=True"]])
def test_a_copied_run_is_the_folder_that_it_is_in(tmp_path, words):
    (tmp_path / "config.json").write_text(saved_text(Settings(output="a")))
    assert load_settings(tmp_path, words).output == "a"
    (tmp_path / "checkpoints").mkdir()
    assert load_settings(tmp_path / "config.json", words).output == str(tmp_path)
    assert load_settings(tmp_path, [*words, "output=c"]).output == "c"


@pytest.mark.parametrize(
    "words",
    [
        "",
        "gradient_acc=8",
        "device_num_per_node=4",
        "network=vit_t",
        "sync_bn=1",
        "freeze_backbone_steps=9",
    ],
)
def test_a_batch_of_one_is_refused_where_batch_norm_would_train_on_it(words):
    with pytest.raises(UserError, match=r"batch_size is 1.*freeze_bn"):
        Schedule(load_settings("base", ["batch_size=1", "total_steps=10", *words.split()]), 100)


@pytest.mark.parametrize(
    "words",
    ["freeze_bn=1", "sync_bn=1 device_num_per_node=2", "network=a:b", "freeze_backbone_steps=10"],
)
def test_a_batch_of_one_is_taken_elsewhere(words):
    Schedule(load_settings("base", ["batch_size=1", "total_steps=10", *words.split()]), 100)


@pytest.mark.parametrize(
    ("given", "warns"),
    [({}, True), ({"decay_epoch": (2,)}, False), ({"lr_schedule": "cosine"}, False)],
)
def test_a_step_schedule_with_no_boundary_gets_a_warning(given, warns, caplog):
    Schedule(Settings(**given), 1000)
    assert ("never falls" in caplog.text) == warns


def test_an_own_network_is_tried_on_one_image(tmp_path, monkeypatch):
    own = pytest.importorskip("oneflow_face.models.own")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one_image_nets.py").write_text(
        "from torch import nn\n"
        "def ending(norm):\n"
        "    return lambda **_: nn.Sequential(nn.Flatten(), nn.Linear(768, 4), norm(4))\n"
        "batch, layer = ending(nn.BatchNorm1d), ending(nn.LayerNorm)\n"
    )

    def check(name):
        settings = Settings(network=f"one_image_nets:{name}", embedding_size=4, image_size=16)
        spec = spec_from_settings(settings)
        own.OwnBackbone(spec).check_single_image(spec)

    check("layer")
    with pytest.raises(UserError, match="batch_size is 1"):
        check("batch")
