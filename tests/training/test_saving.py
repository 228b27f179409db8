"""Saving and loading on threads, with an engine that only holds arrays."""

import threading

import numpy as np
import pytest
import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.system.store import Folder
from oneflow_face.training import saving
from oneflow_face.training.init import resume
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.training.saving import Saver
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.checkpoint import DamagedCheckpointError, Manifest
from tests.distributed.threads import PATIENCE, on_ranks
from tests.training.tiny import saved_arrays, saved_steps

CLASSES, WIDTH = 11, 4
CENTRES = np.arange(CLASSES * WIDTH, dtype=np.float32).reshape(CLASSES, WIDTH)
STATE = Manifest(
    step=1,
    position=8,
    num_classes=CLASSES,
    model=ModelSpec("y1", WIDTH),
    fingerprint="data",
    settings={},
)


class HeldArrays:
    def __init__(self, context, fill=1):
        self.shard = shard_of(CLASSES, context.rank, context.size)
        self.head = {"centres": CENTRES * fill, "velocity": CENTRES * -fill}
        self.backbone, self.optimiser = {"w": np.full(3, fill)}, {"velocity.w": np.full(3, -fill)}

    def weights(self):
        return self.backbone

    def optimiser_state(self):
        return self.optimiser

    def load_weights(self, weights):
        self.backbone = weights

    def load_optimiser_state(self, state):
        self.optimiser = state

    def rows(self, start, stop):
        assert self.shard.start <= start < stop <= self.shard.stop
        return {name: rows[start:stop].copy() for name, rows in self.head.items()}

    def load_rows(self, start, rows):
        for name, array in rows.items():
            assert self.shard.start <= start < start + len(array) <= self.shard.stop
            self.head[name][start : start + len(array)] = array


@pytest.fixture(autouse=True)
def two_rows_a_file(monkeypatch):
    monkeypatch.setattr(saving, "SMALLEST_FILE", 2 * 2 * WIDTH * 4)


def saver_for(folder, context, engine=None, **settings):
    settings = Settings(embedding_size=WIDTH, **settings)
    run = RunFolder(folder, "", lock=False) if context.rank == 0 else None
    return Saver(settings, engine or HeldArrays(context), context, Folder(folder), run)


def seen_by(context, run, shared):
    """Without a shared disk, only ranks 0 and 1 are on the run folder's node."""
    return run if shared or context.rank < 2 else run / "on another node"


def save(run, size, shared=True, step=1, **settings):
    def work(context):
        saver = saver_for(seen_by(context, run, shared), context, **settings)
        saver.save(STATE.model_copy(update={"step": step}))
        return saver.wait()

    return on_ranks(size, work)


def load(run, size, shared):
    manifest = checkpoint.read_manifest(run_files.checkpoint_folder(run, 1))

    def work(context):
        engine, folder = (
            HeldArrays(context, 0),
            run_files.checkpoint_folder(seen_by(context, run, shared), 1),
        )
        resume.load(folder, manifest, engine, engine.shard, context)
        return engine

    return on_ranks(size, work)


@pytest.mark.parametrize("budget", [0, 1])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("size", [1, 3, 5])
def test_every_class_keeps_its_rows_from_four_ranks_to_any(tmp_path, budget, shared, size):
    assert save(tmp_path, 4, shared, checkpoint_memory_mb=budget) == [None] * 4
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "checkpoints"}
    np.testing.assert_array_equal(saved_arrays(tmp_path, 1)["centres"], CENTRES)
    for engine in load(tmp_path, size, shared):
        own = slice(engine.shard.start, engine.shard.stop)
        np.testing.assert_array_equal(engine.head["centres"][own], CENTRES[own])
        np.testing.assert_array_equal(engine.head["velocity"][own], -CENTRES[own])
        assert (engine.backbone["w"][0], engine.optimiser["velocity.w"][0]) == (1, -1)


@pytest.mark.parametrize("shared", [True, False])
def test_all_ranks_learn_of_a_file_that_one_needs_and_is_missing(tmp_path, shared):
    save(tmp_path, 4)
    (run_files.checkpoint_folder(tmp_path, 1) / "head-9-11.safetensors").unlink()
    for error in load(tmp_path, 3, shared):
        assert isinstance(error, DamagedCheckpointError)
        assert "head-9-11.safetensors is missing" in str(error)


def test_training_goes_on_beside_a_save_and_does_not_change_it(tmp_path, monkeypatch):
    trained, begin = threading.Event(), RunFolder.begin_checkpoint
    monkeypatch.setattr(
        RunFolder, "begin_checkpoint", lambda *given: trained.wait(PATIENCE) and begin(*given)
    )
    engine = HeldArrays(RankContext())
    saver = saver_for(tmp_path, RankContext(), engine)
    saver.save(STATE)
    assert saved_steps(tmp_path) == []
    engine.head["centres"] += 1
    trained.set()
    saver.wait()
    np.testing.assert_array_equal(saved_arrays(tmp_path, 1)["centres"], CENTRES)


def test_past_the_budget_only_a_few_files_are_held_at_once(tmp_path):
    engine, written = HeldArrays(RankContext()), []
    rows = engine.rows
    engine.rows = lambda *span: written.append(len(list(tmp_path.rglob("head-*")))) or rows(*span)
    saver_for(tmp_path, RankContext(), engine, checkpoint_memory_mb=0).save(STATE)
    assert len(written) == 6
    assert all(read - done < checkpoint.FILES_AT_ONCE for read, done in enumerate(written))
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("shared", [True, False])
def test_a_failed_save_is_told_to_all_and_prunes_nothing(tmp_path, monkeypatch, shared):
    save(tmp_path, 3, shared)
    sync = saving.atomic.sync

    def fail(path):
        if path.name == "head-8-10.safetensors":
            raise OSError("no room")
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(saving.atomic, "sync", fail)
        for failure in save(tmp_path, 3, shared, step=2, keep_checkpoints=1):
            assert failure.endswith("step-2 could not be written: no room.")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-1"]


def test_the_latest_are_kept_and_the_best_of_each_choice_of_sets(tmp_path):
    def run(scores, targets):
        saver = saver_for(tmp_path, RankContext(), keep_checkpoints=2, val_targets=targets)
        for step, score in scores.items():
            saver.save(STATE.model_copy(update={"step": step}))
            saver.record_score(step, score)
        return saver

    run({1: 0.5, 2: 0.9, 3: 0.9, 4: None, 5: 0.7, 6: 0.6}, ["easy"])
    assert saved_steps(tmp_path) == [2, 5, 6]
    resumed = run({}, ["easy"])
    assert (resumed.is_best(0.9), resumed.is_best(0.91)) == (False, True)
    run({7: 0.3, 8: 0.2, 9: 0.1}, ["hard"])
    assert saved_steps(tmp_path) == [2, 7, 8, 9]


@pytest.mark.parametrize(("classes", "files"), [(10**6, 31), (10**8, 1000), (5 * 10**8, 1000)])
def test_a_large_head_has_about_a_thousand_files(monkeypatch, classes, files):
    monkeypatch.undo()
    settings = Settings(head_storage="bf16", head_optimizer="rowwise")
    assert round(classes * 1028 / saving.file_bytes(settings, classes)) == files


def test_head_files_agree_with_the_safetensors_package():
    rows = {"centres": np.arange(15, dtype=np.uint16).reshape(5, 3), "accumulator": CENTRES[:5, :2]}
    written = b"".join(checkpoint.pack_rows(rows))
    np.testing.assert_equal(safetensors.numpy.load(written), rows)
    for data in (written, safetensors.numpy.save({name: rows[name].copy() for name in rows})):
        first, cut = checkpoint.cut_rows(data, 10, 11, 14)
        assert first == 11
        np.testing.assert_equal(cut, {name: array[1:4] for name, array in rows.items()})
        assert all(array.flags.aligned for array in cut.values())


@pytest.mark.parametrize(
    ("name", "position", "fresh"),
    [("variance", 220, 0), ("accumulator", 220, 20), ("accumulator", 11, 8)],
)
def test_state_that_the_checkpoint_lacks_is_fresh_whatever_was_there(
    tmp_path, name, position, fresh
):
    save(tmp_path, 1)
    folder, engine = run_files.checkpoint_folder(tmp_path, 1), HeldArrays(RankContext(), 2)
    manifest = checkpoint.read_manifest(folder).model_copy(update={"position": position})
    engine.head[name] = engine.head.pop("velocity")
    resume.load(folder, manifest, engine, engine.shard, RankContext())
    np.testing.assert_equal(engine.head, {"centres": CENTRES, name: np.full_like(CENTRES, fresh)})


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade") as caught:
        checkpoint.read_manifest(tmp_path)
    assert not isinstance(caught.value, DamagedCheckpointError)
