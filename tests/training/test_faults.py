import shutil
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.demo.faces import draw_face
from oneflow_face.errors import JobError, UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.training import job
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights import checkpoint
from tests.conftest import ROOT
from tests.distributed.threads import PATIENCE
from tests.launch.running import PROGRAM
from tests.training import tiny
from tests.training.faults import before_each_step, overflow_on_rank_1, overflowing
from tests.training.tiny import logged, saved_arrays, saved_steps, train_here

DAMAGED = {3: lambda image: b"", 8: lambda image: image[: len(image) // 2]}


def test_all_ranks_skip_one_ranks_overflow_and_stop_at_the_twentieth(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    run = tmp_path / "run"
    settings = tiny.TINY | {"ofrecord_path": tiny.write_faces(tmp_path / "faces", 8, 2, DAMAGED)}
    settings |= {"device_num_per_node": 2, "checkpoint_every": 1, "keep_checkpoints": 99}
    with pytest.raises(JobError, match=r"20 steps in a row .* from step 5 to step 24"):
        run_job(
            overflow_on_rank_1,
            Settings(**settings, output=str(run)),
            {"steps": [1, 3, *range(5, 40)]},
        )

    assert [step for step, line in logged(run).items() if not line["skipped"]] == [2, 4]
    assert saved_steps(run) == list(range(1, 24))
    first, second, third, fourth, last = (saved_arrays(run, step) for step in (1, 2, 3, 4, 23))
    assert not first["velocity"].any()
    assert second["velocity"].all()
    for name in second.keys() - {"torch.bad_in_a_row"}:
        assert np.isfinite(fourth[name]).all(), name
        np.testing.assert_array_equal(third[name], second[name], name)
        np.testing.assert_array_equal(last[name], fourth[name], name)
    log = (run / "train.log").read_text()
    assert log.count("Leaving out an unreadable image") == 2
    assert "to step 24" in log


def test_divergence_does_not_wait_for_a_log_line(tmp_path):
    with overflowing(range(5, 99)), pytest.raises(JobError, match="from step 5 to step 24"):
        train_here(tmp_path, total_steps=50, log_every=1000, checkpoint_every=50)
    assert list(logged(tmp_path)) == [24]


def test_a_bad_image_is_counted_once_wherever_the_data_lies(tmp_path):
    settings = {"use_synthetic_data": False, "num_image": None, "total_steps": 8}
    here = tiny.write_faces(tmp_path / "here", 8, 2, DAMAGED)
    there = str(shutil.copytree(here, tmp_path / "there"))
    train_here(tmp_path / "run", **settings, ofrecord_path=here, max_steps=4)
    result = train_here(tmp_path / "run", **settings, ofrecord_path=there, resume=True)
    assert result["bad_images"] == 2
    log = (tmp_path / "run" / "train.log").read_text()
    assert [log.count(f"part-00000, record {record},") for record in DAMAGED] == [1, 1]


def test_too_many_bad_images_end_the_job_once_it_has_saved(tmp_path):
    settings = {"use_synthetic_data": False, "num_image": None, "shuffle": False}
    faces = tiny.write_faces(tmp_path / "faces", 8, 2, DAMAGED)
    with pytest.raises(JobError, match=r"over max_bad_images=1\. The last is part-00000, record 8"):
        train_here(tmp_path / "run", **settings, ofrecord_path=faces, max_bad_images=1)
    assert saved_steps(tmp_path / "run") == [3]


def test_a_crash_lets_the_save_in_the_background_finish(tmp_path, monkeypatch):
    crashed, write = threading.Event(), checkpoint.write_manifest
    monkeypatch.setattr(
        checkpoint, "write_manifest", lambda *given: crashed.wait(PATIENCE) and write(*given)
    )

    def crash(batch):
        if batch.step == 3:
            crashed.set()
            raise MemoryError

    with before_each_step(crash), pytest.raises(MemoryError):
        train_here(tmp_path, checkpoint_every=2)
    assert saved_steps(tmp_path) == [2]


def test_a_job_that_ends_in_validation_has_saved_and_is_scored_on_resuming(tmp_path, monkeypatch):
    pairs = tmp_path / "pairs.bin"
    write_bin(pairs, [draw_face(k // 3, k, 16) for k in range(8)], [True, False] * 2)
    run = tmp_path / "run"
    settings = {"total_steps": 2, "val_targets": [str(pairs)], "nrof_folds": 2}
    with monkeypatch.context() as patch:
        patch.setattr(job, "score_sets", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_here(run, **settings)
    assert saved_steps(run) == [2]

    accuracy = train_here(run, **settings, resume=True)["scores"]["pairs"]["accuracy"]
    assert checkpoint.read_manifest(run / "checkpoints" / "step-2").score == accuracy


def test_two_jobs_cannot_share_a_run_folder(tmp_path):
    with closing(RunFolder(tmp_path, "other")), pytest.raises(UserError, match="another job"):
        train_here(tmp_path, resume="auto", overwrite=True)


def test_a_run_that_failed_before_its_first_step_is_not_in_the_way(tmp_path):
    with before_each_step(lambda batch: 1 / 0), pytest.raises(ZeroDivisionError):
        train_here(tmp_path)
    assert train_here(tmp_path, total_steps=1)["step"] == 1


@pytest.mark.parametrize("resume", [False, "auto"])
def test_a_users_own_config_json_is_not_overwritten(tmp_path, resume):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="overwrite=True"):
        train_here(tmp_path, resume=resume)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path):
    disk, run = tmp_path / "disk", tmp_path / "run"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", disk]
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", *mount]).returncode:
        pytest.skip("a small disk of the test's own needs root and `unshare`")
    settings = tiny.SYNTHETIC | {"total_steps": 4, "checkpoint_every": 1}
    train_here(run, **settings, max_steps=1)
    used = sum(path.stat().st_size for path in run.rglob("*"))

    # Room for the run as it is and for its logs, but for no second copy of the weights.
    script = 'mount -t tmpfs -o size=$1 tmpfs "$2" && cp -a "$3/." "$2" || exit 9\n'
    script += 'disk=$2 copy=$4; shift 4; "$@"; status=$?; cp -a "$disk" "$copy"; exit $status'
    command = [
        "unshare",
        "-m",
        "sh",
        "-c",
        script,
        "sh",
        used + 400_000,
        disk,
        run,
        tmp_path / "after",
    ]
    command += [*PROGRAM, *tiny.words(settings | {"output": disk, "resume": True})]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)

    assert done.returncode == 1, done.stderr
    assert "step-2 could not be written: [Errno 28]" in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.glob("after/checkpoints/*")] == ["step-1"]
    assert train_here(tmp_path / "after", **settings, resume=True)["step"] == 4
