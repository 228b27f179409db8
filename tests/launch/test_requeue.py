"""A requeued Slurm job goes on from its own run folder, or is refused."""

import shutil
from types import SimpleNamespace

import pytest

from oneflow_face.errors import UserError
from oneflow_face.launch import requeue
from tests.training import tiny


@pytest.fixture(autouse=True)
def slurm_job(monkeypatch, tmp_path):
    """The job is number 7. `nfs/` is a shared disk, and `nfs/local/` a local one inside it."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    types = {"/": "ext4", tmp_path / "nfs": "nfs4", tmp_path / "nfs/local": "xfs"}
    mounts = [SimpleNamespace(mountpoint=str(path), fstype=types[path]) for path in types]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)


def test_a_job_that_lost_its_checkpoints_is_refused_until_they_are_back(monkeypatch, tmp_path):
    run, job = tmp_path / "run", {"total_steps": 3, "resume": "auto"}
    tiny.train_here(run, **job, max_steps=1)
    run.rename(tmp_path / "first node")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(UserError, match=r"requeued job 7, but output=.*run on this node"):
        tiny.train_here(run, **job)
    assert not run.exists()
    shutil.copytree(tmp_path / "first node", run)
    tiny.train_here(run, **job)
    assert tiny.saved_steps(run) == [1, 3]


def test_a_job_that_was_requeued_while_it_opened_its_data_runs(monkeypatch, tmp_path):
    run, job = tmp_path / "run", {"total_steps": 2, "resume": "auto"}
    with monkeypatch.context() as first_start:
        first_start.setattr("oneflow_face.training.job.open_inputs", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tiny.train_here(run, **job)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    tiny.train_here(run, **job)
    assert tiny.saved_steps(run) == [2]


def test_a_folder_that_another_job_left_on_this_node_does_not_count(monkeypatch, tmp_path):
    requeue.check_requeue(tmp_path / "run")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    with pytest.raises(UserError, match="requeued job 8"):
        requeue.check_requeue(tmp_path / "run")


def test_only_on_a_shared_disk_a_job_may_be_requeued_before_it_ever_starts(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    requeue.check_requeue(tmp_path / "nfs/run")
    assert (tmp_path / "nfs/run").is_dir()
    with pytest.raises(UserError, match="requeued"):
        requeue.check_requeue(tmp_path / "nfs/local/run")


def test_outside_slurm_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID")
    requeue.check_requeue(tmp_path / "run")
    assert not (tmp_path / "run").exists()
