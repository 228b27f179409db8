"""Runs whose output is a URL, on a store in a folder. `test_object_store.py` has a real one."""

import json
import shutil
from itertools import repeat

import numpy as np
import pytest

from oneflow_face import load_model
from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.demo.faces import draw_face
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.system import bucket
from oneflow_face.system.background import in_thread
from oneflow_face.system.cache import cache_folder
from oneflow_face.training.job import train
from oneflow_face.training.lease import Lease, LeaseLostError
from oneflow_face.weights.open import find_model
from tests.launch.running import until
from tests.system.flaky import failing, url_of
from tests.training import tiny
from tests.training.faults import before_each_step

JOB = {"total_steps": 6, "checkpoint_every": 2, "keep_checkpoints": 2}
pytestmark = pytest.mark.usefixtures("flaky")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    tiny.train_here(run := tmp_path_factory.mktemp("unbroken"), **JOB)
    return run


def train_at(folder, **changes):
    return tiny.train_here(url_of(folder), **JOB | changes)


def names_in(run):
    found = {path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file()}
    return {name for name in found if not name.startswith(".lease/")}


@pytest.mark.parametrize("memory", [0, 1024])
def test_a_resumed_run_leaves_in_the_store_what_it_would_on_a_disk(tmp_path, unbroken, memory):
    train_at(tmp_path, max_steps=3, checkpoint_memory_mb=memory)
    result = train(load_settings(url_of(tmp_path), {"resume": True}), RankContext(), {})
    assert result["model"] == url_of(tmp_path / "model.safetensors")
    assert names_in(tmp_path) == names_in(unbroken)
    tiny.assert_same_state(tmp_path, unbroken, 6)
    assert list(tiny.logged(tmp_path)) == [1, 2, 3, 4, 5, 6]
    assert (
        f"Resuming from {url_of(tmp_path)}/checkpoints/step-3"
        in (tmp_path / "train.log").read_text()
    )


def test_a_run_is_only_replaced_when_asked_and_others_files_stay(tmp_path):
    train_at(tmp_path)
    (tmp_path / "checkpoints" / "step-6" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=f"^{url_of(tmp_path)} already holds a run"):
        train_at(tmp_path)
    with pytest.raises(UserError, match="where the new run would replace it"):
        train_at(tmp_path, overwrite=True, model_load_dir=url_of(tmp_path / "checkpoints/step-4"))
    train_at(tmp_path, overwrite=True, total_steps=1)
    later = {name for name in names_in(tmp_path) if "/" in name and "step-1/" not in name}
    assert later == {"checkpoints/step-6/notes.txt"}


def test_someone_elses_file_is_in_the_way(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(UserError, match="is in the way"):
        train_at(tmp_path, overwrite=True)
    assert names_in(tmp_path) == {"model.safetensors"}


def test_a_checkpoint_without_a_manifest_is_removed_and_a_damaged_one_kept(tmp_path, unbroken):
    train_at(tmp_path, max_steps=5, keep_checkpoints=3)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "checkpoints" / "step-5" / "manifest.json").unlink()
    (tmp_path / "checkpoints" / "step-4" / "head-0-11.safetensors").write_text("damaged")
    train_at(tmp_path, resume="auto")
    (aside,) = tmp_path.glob("checkpoints/step-4.damaged-*")
    assert (aside / "head-0-11.safetensors").read_text() == "damaged"
    assert {name for name in names_in(tmp_path) if "damaged" not in name} == names_in(unbroken)
    tiny.assert_same_state(tmp_path, unbroken, 6)


def test_a_store_that_fails_is_not_taken_for_a_damaged_checkpoint(tmp_path, flaky, monkeypatch):
    train_at(tmp_path, max_steps=4)
    before = names_in(tmp_path)
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 0)
    flaky(failing(repeat(OSError("busy")), only="step-4/head-0-11.safetensors"))
    with pytest.raises(UserError, match="cannot be read: OSError: busy"):
        train_at(tmp_path, resume=True)
    assert names_in(tmp_path) == before


def test_a_model_that_the_store_refuses_is_kept(tmp_path, flaky, monkeypatch, unbroken, messages):
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 0)
    flaky(failing(repeat(OSError("busy")), only="/model.safetensors"))
    with pytest.raises(UserError, match="cannot be written: OSError: busy"):
        train_at(tmp_path)
    (kept,) = cache_folder("unsent").glob(f"{tmp_path.name}-*")
    assert f"It is on node 0, as {kept}." in messages.text
    assert kept.read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_logs_arrive_as_the_run_goes(tmp_path, monkeypatch):
    monkeypatch.setattr("oneflow_face.training.bucket_run.PUBLISH_SECONDS", 0.01)
    with before_each_step(lambda batch: batch.step == 2 and until(lambda: tiny.logged(tmp_path))):
        train_at(tmp_path, total_steps=2, profile_start=2)
    assert json.loads((tmp_path / "profile" / "steps-2-11-rank-0.json").read_text())


def test_a_live_job_keeps_its_run_and_a_dead_one_is_waited_out(tmp_path):
    first = Lease(url_of(tmp_path), "", seconds=60)
    second = in_thread(Lease, url_of(tmp_path), "", 60)
    until(lambda: first.renew() or second.done())
    assert "another job, on " in str(second.exception())
    first.release()
    dead = Lease(url_of(tmp_path), "", seconds=0.01)
    assert Lease(url_of(tmp_path), "", seconds=60).name.startswith(".lease/000000003-")
    with pytest.raises(LeaseLostError):
        dead.renew()


def test_a_job_whose_lease_was_removed_gives_way_to_a_new_one(tmp_path):
    Lease(url_of(tmp_path), "", seconds=60).release()
    old = Lease(url_of(tmp_path), "", seconds=60)
    shutil.rmtree(tmp_path / ".lease")
    new = Lease(url_of(tmp_path), "", seconds=60)
    with pytest.raises(LeaseLostError):
        old.renew()
    new.renew()


def test_a_run_that_was_uploaded_during_a_save_keeps_its_whole_checkpoint(tmp_path):
    tiny.train_here(tmp_path, **JOB, max_steps=4)
    shutil.copytree(tmp_path / "checkpoints/step-4", tmp_path / "checkpoints/step-4.partial")
    train_at(tmp_path, resume=True)
    assert (tmp_path / "checkpoints/step-4/head-0-11.safetensors").exists()


def test_a_job_that_was_taken_over_writes_nothing_more(tmp_path):
    left = {}

    def take_over(batch):
        if batch.step == 2:
            Lease(url_of(tmp_path), "0" * 16, seconds=60)
            left.update({name: (tmp_path / name).read_bytes() for name in names_in(tmp_path)})

    settings = Settings(**tiny.SYNTHETIC | JOB, output=url_of(tmp_path))
    with before_each_step(take_over), pytest.raises(JobError, match="has taken over"):
        train(settings, RankContext(launch_id="0" * 16), {})
    assert {name: (tmp_path / name).read_bytes() for name in names_in(tmp_path)} == left


@pytest.mark.slow
def test_a_run_at_a_url_is_a_model_and_a_start_for_another(tmp_path, flaky, program):
    run, data = tmp_path / "run", tiny.write_faces(tmp_path / "data", 4, 4)
    write_bin(
        tmp_path / "data" / "pairs.bin",
        [draw_face(k // 3, k, 16) for k in range(12)],
        [True, False] * 3,
    )
    job = {"use_synthetic_data": False, "num_classes": None, "num_image": None, "nrof_folds": 1}
    job |= {"ofrecord_path": url_of(data), "val_targets": ["pairs"], "val_every": 2}
    train_at(run, **job, stage_dir=str(tmp_path / "ram"))
    assert len(list((tmp_path / "ram").rglob("part-00000"))) == 1

    fetched, image = [], np.full((1, 16, 16, 3), 7, np.uint8)
    flaky(lambda action, path: action in ("read", "download") and fetched.append(path))
    for name in ("", ":best", "/checkpoints/step-4", "/model.safetensors"):
        assert find_model(url_of(run) + name).step == find_model(f"{run}{name}").step
    np.testing.assert_array_equal(
        load_model(url_of(run)).embed(image), load_model(run).embed(image)
    )
    assert not any("head-" in path or "optimiser" in path for path in fetched)
    assert inspect(url_of(run), verify=True)["classes"] == 4
    from_store, from_disk = (
        json.loads(program("eval", *names, "--folds=1", "--json").stdout)
        for names in ((f"file://{run}", f"file://{data}/pairs.bin"), (run, f"{data}/pairs.bin"))
    )
    assert from_store == from_disk

    for source, output in ((url_of(run), "from the store"), (str(run), "from the disk")):
        tiny.train_here(
            tmp_path / output, **job, total_steps=1, model_load_dir=source, head_init="keep"
        )
    tiny.assert_same_state(tmp_path / "from the store", tmp_path / "from the disk", 1)
