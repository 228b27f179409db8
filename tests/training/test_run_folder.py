"""A run folder keeps what is the user's, and never passes off one state or person as another."""

import errno
import json
import resource
import shutil
from contextlib import closing

import pytest

import oneflow_face
from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.training.job import train
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights import checkpoint
from tests.training import tiny
from tests.training.faults import before_each_step
from tests.training.tiny import saved_steps, train_here

PEOPLE = ["ann", "bob", "cy", "di"]
SHIFTED = ["ann", "cy", "di", "ed"]


def name_people(data, people):
    rows = (f"{label},{name}\n" for label, name in enumerate(people) if name)
    (data / "classes.csv").write_text("label,name\n" + "".join(rows))


def on(data, **settings):
    return {"use_synthetic_data": False, "num_image": None, "ofrecord_path": str(data)} | settings


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine(folder):
    return sorted(name for name, data in contents(folder).items() if data == b"mine")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    tiny.write_faces(folder / "data", 4, 2)
    name_people(folder / "data", PEOPLE)
    train_here(folder / "run", **on(folder / "data"), total_steps=2, max_steps=1)
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first / "run", tmp_path / "run")


@pytest.fixture
def data(first, tmp_path):
    return shutil.copytree(first / "data", tmp_path / "data")


def test_a_run_that_was_resumed_and_killed_means_its_latest_weights(run, data):
    settings = on(data, total_steps=9, checkpoint_every=1, keep_checkpoints=1)
    with before_each_step(lambda batch: 1 / (batch.step - 3)), pytest.raises(ZeroDivisionError):
        train_here(run, **settings, resume=True)
    assert oneflow_face.load_model(run).step == 2
    assert oneflow_face.load_model(run / "model.safetensors").step == 1


SHARED = ["checkpoints/old.pt", "checkpoints/step-final/x", "profile/a.json", "notes.txt"]
SHARED += ["tensorboard/events.out.tfevents.1700000000.host.1.0", "checkpoints/step-a.partial"]


@pytest.mark.parametrize(
    "name",
    ["config.json", "train.log", "model.safetensors", "classes.csv", "checkpoints/step-5/model.pt"],
)
def test_overwrite_refuses_to_replace_what_no_run_wrote(tmp_path, data, name):
    put(tmp_path / "proj", name, *SHARED)
    before = contents(tmp_path / "proj")
    with pytest.raises(UserError, match="in the way"):
        train_here(tmp_path / "proj", **on(data), overwrite=True)
    assert contents(tmp_path / "proj") == before


@pytest.mark.parametrize("has_lock", [True, False])
def test_overwrite_removes_only_the_runs_files(run, has_lock):
    put(run, *SHARED, "checkpoints/step-1/model.onnx", "profile/steps-1-2-rank-0.json")
    if not has_lock:
        (run / ".lock").unlink()
    train_here(run, total_steps=2, overwrite=True)
    (kept,) = run.glob("checkpoints/step-1.kept-*/*")
    assert mine(run) == sorted([*SHARED, str(kept.relative_to(run))])
    assert saved_steps(run) == [2]
    assert not (run / "classes.csv").exists()


def test_pruning_keeps_what_the_user_put_in_a_checkpoint(run, data):
    put(run, "checkpoints/step-1/model.onnx")
    train_here(run, **on(data), total_steps=2, keep_checkpoints=1, resume=True)
    assert (saved_steps(run), len(mine(run))) == ([2], 1)


@pytest.mark.parametrize(
    "source", ["run", "run/model.safetensors", "run/checkpoints/step-1", "link", "data/../run"]
)
def test_a_source_that_the_new_run_would_replace_is_refused(run, data, source):
    (run.parent / "link").symlink_to(run / "model.safetensors")
    before = contents(run)
    with pytest.raises(UserError, match="lies in output"):
        train_here(run, model_load_dir=str(run.parent / source), overwrite=True)
    assert contents(run) == before


@pytest.mark.parametrize("people", [SHIFTED, ["bob", "ann", "cy", "di"], [*PEOPLE[:3], "", "di"]])
@pytest.mark.parametrize("way", ["in place", "elsewhere", "without the run's names"])
def test_resuming_after_labels_shifted_is_refused(run, data, people, way):
    name_people(data, people)
    if way == "without the run's names":
        (run / "classes.csv").unlink()
    output, resume = (run.parent / "new", str(run)) if way == "elsewhere" else (run, True)
    before = contents(run)
    with pytest.raises(UserError, match="wrong people"):
        train_here(output, **on(data), resume=resume)
    assert contents(run) == before


def test_a_person_may_join_under_an_unused_label(run, data):
    name_people(data, [*PEOPLE, "ed"])
    train_here(run, **on(data), total_steps=1, resume=True)
    assert "4,ed" in (run / "classes.csv").read_text()


def test_top_1_on_a_set_with_shifted_labels_is_refused(tmp_path, data):
    other = shutil.copytree(data, tmp_path / "other")
    name_people(other, SHIFTED)
    with pytest.raises(UserError, match=r"label 1 is 'bob' in .*, but 'cy' in .*other"):
        train_here(tmp_path / "new", **on(data), val_targets=[str(other)])


def test_a_copied_run_goes_on_in_the_copy(first, run):
    before = contents(first / "run")
    train(load_settings(run / "config.json", ["resume=True"]), RankContext(), {})
    assert saved_steps(run) == [1, 2]
    assert contents(first / "run") == before


def test_the_best_checkpoint_can_be_resumed_from_and_fine_tuned(run, data, tmp_path):
    folder = run / "checkpoints" / "step-1"
    scored = checkpoint.read_manifest(folder).model_copy(update={"score": 0.5})
    checkpoint.write_manifest(folder, scored)
    shutil.copytree(folder, folder.with_name("step-7"), ignore=shutil.ignore_patterns("*.json"))
    for key in ("resume", "model_load_dir"):
        train_here(tmp_path / key, **on(data), total_steps=1, **{key: f"{run}:best"})
        assert f"from {folder}." in (tmp_path / key / "train.log").read_text()


def test_a_password_in_an_old_manifest_reaches_nothing_new(run, data, caplog):
    path = run / "checkpoints" / "step-1" / "manifest.json"
    fields = json.loads(path.read_text())
    del fields["sha256"]
    fields["settings"]["sacred_mongo_host"] = "mongodb://me:hunter2@127.0.0.1/db"
    path.write_text(json.dumps(fields))
    assert "hunter2" not in repr(checkpoint.read_manifest(path.parent))
    train_here(run, **on(data), total_steps=2, resume=True)
    assert [name for name, data in contents(run).items() if b"hunter2" in data] == [
        str(path.relative_to(run))
    ]
    assert "hunter2" not in caplog.text


def test_a_disk_that_is_full_from_the_start_is_named(tmp_path):
    run = RunFolder(tmp_path, "")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match=str(tmp_path)), closing(run):
            run.begin(Settings(), None, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_that_cannot_be_locked_is_refused(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UserError, match=r"No locks available.*lock_output=False"):
        train_here(tmp_path, total_steps=1)
    train_here(tmp_path, total_steps=1, lock_output=False)
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("grows", [False, True])
def test_the_copy_of_private_names_is_private(first, data, tmp_path, grows):
    data.chmod(0o700)
    keep = {"model_load_dir": str(first / "run"), "head_init": "keep"} if grows else {}
    train_here(tmp_path / "new", **on(data), **keep, total_steps=1)
    assert (tmp_path / "new" / "classes.csv").stat().st_mode & 0o077 == 0
