import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.distributed.threads import free_port
from tests.launch import jobs
from tests.launch.running import Background, alive, until


@contextmanager
def counting(folder, settings=None, arguments=None, prefix=(), **options):
    settings = {"output": folder, "device_num_per_node": 2} | (settings or {})
    command = [*prefix, *jobs.command("count", settings, arguments)]
    with Background(folder / "launcher", command, **options) as launcher:
        ranks = launcher.until(lambda: jobs.ranks_in(folder, 2))
        yield launcher, ranks
        until(lambda: not any(map(alive, ranks)))


def saved_steps(folder):
    return [path.read_text() for path in sorted(folder.glob("saved-*"))]


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm to a rank"])
def test_all_ranks_stop_at_one_step_and_save(tmp_path, how):
    with counting(tmp_path, start_new_session=True) as (launcher, ranks):
        if how == "ctrl-c":
            os.killpg(launcher.process.pid, signal.SIGINT)
        else:
            ranks[1].terminate()
        assert json.loads(launcher.ends_with(143).stdout)["outcome"] == "stopped"
    first, second = saved_steps(tmp_path)
    assert first == second


def test_ranks_save_and_clear_up_when_the_launcher_and_its_terminal_are_gone(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with counting(tmp_path, stderr=subprocess.PIPE, env=env) as (launcher, _):
        launcher.process.stderr.close()
        launcher.process.kill()
    first, second = saved_steps(tmp_path)
    assert first == second
    assert not list(tmp_path.glob("oneflow-face-*"))


def test_a_job_with_nothing_to_save_is_not_waited_for(tmp_path):
    arguments = {"deaf": True, "has_progress": False}
    with counting(tmp_path, {"grace_period": 10_000}, arguments) as (launcher, _):
        launcher.process.terminate()
        assert "The job stopped, with nothing to save." in launcher.ends_with(143).stderr


def test_the_grace_period_bounds_the_wait(tmp_path):
    with counting(tmp_path, {"grace_period": 1}, {"deaf": True}) as (launcher, _):
        launcher.process.terminate()
        assert "within 1 s (grace_period)" in launcher.ends_with(1).stderr


def test_nohup_outlives_a_logout_and_a_second_ctrl_c_gives_up_saving(tmp_path):
    with counting(tmp_path, {"grace_period": 10_000}, {"deaf": True}, ["nohup"]) as (launcher, _):
        status = (f"/proc/{launcher.process.pid}/status",)
        ignored = subprocess.check_output(["grep", "SigIgn", *status]).split()[1]
        assert int(ignored, 16) >> (signal.SIGHUP - 1) & 1
        launcher.process.send_signal(signal.SIGINT)
        launcher.until(lambda: "Ctrl-C again" in launcher.stderr)
        launcher.process.send_signal(signal.SIGINT)
        assert "stopped without saving" in launcher.ends_with(143).stderr


def test_a_wait_for_other_nodes_can_be_stopped(tmp_path):
    settings = {"num_nodes": 2, "node_ips": ["127.0.0.1", "127.0.0.2"], "master_port": free_port()}
    command = jobs.command("count", settings | {"connect_timeout": 10_000}, node_rank=0)
    with Background(tmp_path / "launcher", command) as launcher:
        launcher.until(launcher.process.net_connections)
        launcher.process.terminate()
        assert "nothing to save" in launcher.ends_with(143).stderr
