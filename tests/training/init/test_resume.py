import json
import os
import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.training_data import StoredImages
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.training.job import train
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.training.saving import row_bytes
from tests.conftest import ROOT
from tests.training import tiny
from tests.training.faults import sigterm_on_last_rank
from tests.training.tiny import assert_same_state, logged, saved_steps, train_here


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    """A run of 5 steps an epoch that SIGTERM stopped at step 7, and its settings."""
    folder = tmp_path_factory.mktemp("three")
    settings = tiny.TINY | {"ofrecord_path": tiny.write_faces(folder / "faces", 29, 2)}
    settings |= {"sample_rate": 0.5, "dropout": 0.3, "precision": "bf16", "head_storage": "bf16"}
    settings |= {"device_num_per_node": 3, "total_steps": 12, "lr_schedule": "cosine"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        patch.setenv("OMP_NUM_THREADS", "1")
        stopped = Settings(**settings, output=str(folder / "run"))
        result = run_job(sigterm_on_last_rank, stopped, {"step": 7})
    assert (result["outcome"], result["step"]) == ("stopped", 7)
    return folder / "run", settings


def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(on_three_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    stopped, settings = on_three_ranks
    resumed, unbroken = shutil.copytree(stopped, tmp_path / "resumed"), tmp_path / "unbroken"
    for run in (resumed, unbroken):
        run_job(train, Settings(**settings, output=str(run), resume="auto"), {})

    assert "Resuming from" in (resumed / "train.log").read_text()
    assert_same_state(resumed, unbroken, 12)
    assert len({(run / "model.safetensors").read_bytes() for run in (resumed, unbroken)}) == 1
    ours, theirs = (
        [(step, line["loss"], line["lr"]) for step, line in logged(run).items()]
        for run in (resumed, unbroken)
    )
    assert len(ours) == 12
    assert ours == theirs


def test_on_another_rank_count_the_epoch_goes_on(on_three_ranks, tmp_path, monkeypatch):
    stopped, settings = on_three_ranks
    settings = settings | {"device_num_per_node": 1, "decode_threads": 1, "total_steps": 29}
    read, seen = StoredImages.read, []
    monkeypatch.setattr(
        StoredImages,
        "read",
        lambda self, images, out: seen.extend(images) or read(self, images, out),
    )
    # Seven steps of 12 are one epoch of 58 images and 26 more. One step of 84 takes the same.
    first = {"output": str(tmp_path / "first"), "batch_size": 84 // 2, "max_steps": 2}
    train(Settings(**settings | first), RankContext(), {})
    taken, seen = seen[58:84], []
    rest = {"output": str(tmp_path / "rest"), "resume": str(stopped), "max_steps": 15}
    train(Settings(**settings | rest), RankContext(), {})

    assert sorted(taken + seen[:32]) == list(range(58))
    assert "device_num_per_node 3 -> 1" in (tmp_path / "rest" / "train.log").read_text()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("one") / "run"
    train_here(run, **SHORT)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


SHORT = {"total_steps": 4, "checkpoint_every": 1, "lr_schedule": "polynomial"}


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit_position(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"position": 17}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("head-0-11.safetensors", flip_last_bit, "does not match its checksum"),
        ("head-0-11.safetensors", lambda path: os.truncate(path, 100), "not match its checksum"),
        ("head-0-11.safetensors", lambda path: os.truncate(path, 9999), "not match its checksum"),
        ("optimiser.safetensors", lambda path: path.unlink(), "optimiser.safetensors is missing"),
        ("manifest.json", lambda path: path.write_text("{"), "not a checkpoint's manifest"),
        ("manifest.json", edit_position, "does not match its checksum"),
        (".", lambda path: path.rename(path.with_suffix(".partial")), "half-written"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_message(run, finished, name, damage, message):
    damage(run / "checkpoints" / "step-4" / name)
    train_here(run, **SHORT, resume=True)
    log = (run / "train.log").read_text()
    assert "Passing over step-4" in log
    assert message in log
    assert f"Resuming from {run}/checkpoints/step-3" in log
    assert_same_state(run, finished, 4)


def test_auto_does_not_start_afresh_over_checkpoints_that_are_all_damaged(run):
    for path in run.glob("checkpoints/*/head-*"):
        path.unlink()
    with pytest.raises(UserError, match=r"no whole checkpoint.*head-0-11.safetensors is missing"):
        train_here(run, **SHORT, resume="auto")
    assert saved_steps(run) == [2, 3, 4]


def test_a_longer_run_has_its_schedule_worked_out_again(run):
    train_here(run, **SHORT | {"total_steps": 8}, resume=True, max_steps=6)
    assert "total_steps 4 -> 8" in (run / "train.log").read_text()
    rates = [line["lr"] for line in logged(run).values()]
    np.testing.assert_allclose(rates, [0.1, 0.075, 0.05, 0.025, 0.05, 0.0375])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_heads_optimiser_may_change_on_resuming(tmp_path, optimizer):
    same = "velocity" if optimizer == "sgd" else "updates, variance, velocity"
    options = {"optimizer": optimizer, "sub_centres": 2, "head_storage": "bf16", "lr": 1e-3}
    for step, (rule, told) in enumerate(
        [
            ("same", ""),
            ("rowwise", f"optimiser: {same} dropped; accumulator started afresh."),
            ("plain", "optimiser: accumulator dropped."),
            ("same", f"optimiser: {same} started afresh."),
        ],
        start=1,
    ):
        train_here(tmp_path, **options, head_optimizer=rule, total_steps=step, resume="auto")
        assert told in (tmp_path / "train.log").read_text()
        folder = tmp_path / "checkpoints" / f"step-{step}"
        manifest = json.loads((folder / "manifest.json").read_text())
        rows = load_file(folder / "head-0-11.safetensors").values()
        assert sum(array.nbytes for array in rows) == 11 * row_bytes(
            Settings(**manifest["settings"])
        )


@pytest.mark.parametrize(
    ("before", "now", "default"), [("same", "rowwise", 3), ("rowwise", "plain", 0.1)]
)
def test_a_head_lr_is_not_carried_to_or_from_rowwise(tmp_path, before, now, default):
    train_here(tmp_path, head_lr=0.004, head_optimizer=before, max_steps=1)
    changed = {"head_optimizer": now, "max_steps": 2, "resume": True}
    with pytest.raises(UserError, match=f"head_lr=0.004 was set for head_optimizer={before}"):
        train_here(tmp_path, head_lr=0.004, **changed)
    with pytest.raises(UserError, match="Add head_lr=None"):
        load_settings(tmp_path / "config.json", changed)
    train(load_settings(tmp_path / "config.json", changed | {"head_lr": None}), RankContext(), {})
    rates = re.findall(r"Head: .*peak learning rate (\S*)", (tmp_path / "train.log").read_text())
    assert rates == ["0.004", str(default)]


def test_a_rowwise_run_of_the_first_release_keeps_its_rate_of_one(tmp_path):
    options = {"head_optimizer": "rowwise", "total_steps": 3, "resume": "auto"}
    train_here(tmp_path / "unbroken", **options, head_lr=1)
    train_here(tmp_path / "run", **options, head_lr=1, max_steps=1)
    path = tmp_path / "run" / "checkpoints" / "step-1" / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["rowwise_lr"], manifest["sha256"]
    manifest["settings"]["head_lr"] = None
    path.write_text(json.dumps(manifest))
    for last in (2, 3):
        train_here(tmp_path / "run", **options, max_steps=last)
    assert_same_state(tmp_path / "run", tmp_path / "unbroken", 3)


def test_a_file_on_the_hub_is_no_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"hf://a/b/c\.pt: it is one file"):
        train_here(tmp_path, model_load_dir="hf://a/b/c.pt", resume=True)


def test_resuming_a_finished_run_takes_no_step_and_restores_its_model(run, finished):
    (run / "model.safetensors").unlink()
    assert train_here(run, **SHORT, resume="auto")["outcome"] == "finished"
    assert (run / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()
    assert logged(run) == logged(finished)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resume": True, "embedding_size": 8}, "embedding_size=16, and this job has 8"),
        ({"resume": True, "num_classes": 12}, "num_classes=11, and this job has 12"),
        ({"resume": "no/such/run"}, "no/such/run: it does not exist"),
        ({}, "already holds a run"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(run, settings, message):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(UserError, match=message):
        train_here(run, **SHORT | settings)
    assert contents() == before


def test_resume_needs_a_checkpoint(tmp_path):
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train_here(tmp_path, resume=True)


def test_overwrite_replaces_the_run_and_nothing_else(run):
    (run / "notes.txt").write_text("mine")
    train_here(run, total_steps=1, overwrite=True)
    assert (saved_steps(run), list(logged(run))) == ([1], [1])
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("in_a_dataset", [False, True])
def test_overwrite_drops_the_old_runs_class_names_but_not_a_datasets(run, in_a_dataset):
    (run / "classes.csv").write_text("label,name\n0,first\n")
    if in_a_dataset:
        (run / "dataset.json").write_text("{}")
    train_here(run, total_steps=1, overwrite=True)
    assert (run / "classes.csv").exists() == in_a_dataset


def test_a_users_own_class_names_are_not_replaced_unasked(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "classes.csv").write_text("mine")
    (tmp_path / "classes.csv").write_text("the dataset's")
    with closing(RunFolder(tmp_path / "out", "")) as folder, pytest.raises(UserError, match="way"):
        folder.begin(Settings(), tmp_path / "classes.csv", None)
    assert (tmp_path / "out" / "classes.csv").read_text() == "mine"
