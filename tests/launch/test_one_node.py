import sys

import psutil
import pytest

from oneflow_face.config.settings import LaunchSettings, Settings
from oneflow_face.distributed.rendezvous import listen
from oneflow_face.errors import JobError, RankLostError, UserError
from oneflow_face.launch.launcher import run_job
from tests.distributed.threads import free_port, together
from tests.launch import jobs


@pytest.fixture
def count(tmp_path):
    def run(*faults, steps=10, ranks=2, **settings):
        settings = Settings(output=str(tmp_path), device_num_per_node=ranks, **settings)
        return run_job(jobs.count, settings, {"faults": faults, "steps": steps})

    before = set(psutil.Process().children())
    yield run
    assert set(psutil.Process().children()) <= before


def test_two_jobs_run_side_by_side_and_never_call_ssh(stand_in, tmp_path, capfd):
    stand_in("ssh", f"touch {tmp_path}/called")
    settings = Settings(device_num_per_node=2, node_ips=["127.0.0.8", "127.0.0.9"], lr=0.3)
    for result in together(run_job, [jobs.describe] * 2, [settings] * 2, [{}] * 2):
        assert result["ranks"] == [[0, 0, 2], [1, 1, 2]]
        assert Settings(**result["settings"]) == settings
    assert not (tmp_path / "called").exists()
    assert capfd.readouterr().out == ""


def test_a_job_runs_on_the_launch_section_alone():
    result = run_job(jobs.settings_class, LaunchSettings(device_num_per_node=2), {})
    assert result["names"] == ["LaunchSettings"] * 2


def test_a_default_that_was_chosen_over_a_preset_reaches_the_ranks():
    settings = Settings(loss="combined", loss_m2=0.5, loss_m3=0)
    result = run_job(jobs.describe, settings, {})
    assert (result["settings"]["loss_m2"], result["settings"]["loss_m3"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((1, "kill"), "^rank 1 was killed by SIGKILL"),
        ((0, "exit"), "^rank 0 exited with status 3"),
        ((1, "crash"), "^rank 1 crashed: division by zero\nTraceback"),
        ((1, "stick"), r"^no progress for 3 s \(hang_timeout\): rank 1 hangs in [^;]*$"),
        (("all", "deadlock"), "all ranks wait for each other"),
    ],
)
def test_a_lost_rank_ends_the_job_by_name(count, fault, message):
    hangs = fault[1] in ("stick", "deadlock")
    with pytest.raises(RankLostError, match=message):
        count(fault, hang_timeout=3 if hangs else 600)


@pytest.mark.slow
def test_a_trial_that_never_ends_is_named_with_its_remedy(count):
    message = r"a trial all-reduce did not finish within 8 s \(connect_timeout\).*NCCL_DEBUG"
    with pytest.raises(RankLostError, match=message):
        count(("all", "route"), connect_timeout=8)


@pytest.mark.slow
def test_a_collective_that_a_device_never_finishes_is_not_taken_for_compiling(count):
    with pytest.raises(RankLostError, match="wait for each other, rank 0 for a collective"):
        count(("all", "queued"), hang_timeout=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "rank", "key"),
    [(2, 0, "rank_timeout"), (2, 1, "rank_timeout"), (1, 0, "hang_timeout")],
)
def test_a_frozen_rank_is_named_and_killed(count, ranks, rank, key):
    with pytest.raises(RankLostError, match=rf"nothing heard from rank {rank} for 5 s \({key}"):
        count((rank, "freeze"), ranks=ranks, **{key: 5})


@pytest.mark.slow
@pytest.mark.parametrize("work", ["slow", "compile"])
def test_long_work_on_one_rank_is_no_hang(count, work):
    assert count((0, work), hang_timeout=4)["outcome"] == "finished"


def test_a_job_restarts_as_one_launch(count, tmp_path, capfd):
    assert count((0, "kill"), (1, "kill"), max_restarts=2)["attempt"] == 2
    assert len({path.read_text() for path in tmp_path.glob("attempt-*")}) == 1


def test_restarts_run_out(count, tmp_path):
    with pytest.raises(RankLostError, match="rank 0 exited"):
        count((0, "kill"), (0, "exit"), ranks=1, max_restarts=1)


def test_a_mistake_names_its_rank_and_is_not_tried_again(count):
    with pytest.raises(UserError, match=r"^rank 1: the file is missing\.$"):
        count((1, "mistake"), max_restarts=3)


def test_a_rank_that_dies_before_the_rendezvous_is_not_waited_for(count, stand_in):
    python = stand_in("failing", f'[ "$LOCAL_RANK" = 1 ] && exit 7\nexec {sys.executable} "$@"')
    with pytest.raises(RankLostError, match=r"^rank 1 exited with status 7"):
        count(worker_python=str(python), connect_timeout=10_000)


def test_an_interpreter_that_is_missing_is_named(count):
    with pytest.raises(UserError, match="/no/python cannot be run on node 0"):
        count(worker_python="/no/python")


def test_an_interpreter_that_does_nothing_is_no_success(count):
    with pytest.raises(JobError, match="without doing the job"):
        count(worker_python="true")


def test_a_port_that_is_taken_is_named(count):
    port = free_port()
    with listen("127.0.0.1", port + 1), pytest.raises(UserError, match=f":{port + 1} "):
        count(master_port=port)
