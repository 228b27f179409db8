"""Ranks that torchrun or Slurm has started."""

import json
import os
import sys
from contextlib import ExitStack

import pytest

from oneflow_face.config.json_file import saved_text
from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.launch.placement import Placement, outside_placement
from tests.distributed.threads import free_port
from tests.launch import jobs
from tests.launch.running import PROGRAM, Background, alive, until
from tests.training import tiny


def torchrun(command):
    words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *words, "--no-python", *command]


def srun(stack, folder, command):
    """Two nodes of one task each."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    step |= {"SLURM_STEP_NODELIST": "gpu[1-2]"}
    envs = [os.environ | step | {"SLURM_PROCID": str(rank)} for rank in range(2)]
    return [
        stack.enter_context(Background(folder / f"task-{rank}", command, env=env))
        for rank, env in enumerate(envs)
    ]


@pytest.fixture
def scontrol(stand_in):
    stand_in("scontrol", '[ "$*" = "show hostnames gpu[1-2]" ] && printf "localhost\\nother\\n"')


@pytest.mark.parametrize(
    "asked", [{}, {"device_num_per_node": 4}, {"num_nodes": 2}, {"device_num_per_node": 8}], ids=str
)
def test_a_launcher_supplies_the_counts_that_the_settings_leave_open(asked):
    settings = Settings(node_ips=["127.0.0.1", "127.0.0.2"], **asked)
    fitted = Placement(0, 8, 0, 4, "127.0.0.1", 0, 0).fitted(settings)
    assert (fitted.num_nodes, fitted.device_num_per_node) == (2, 4)


def test_one_task_a_node_is_refused_where_the_settings_ask_for_eight():
    with pytest.raises(UserError, match=r"8 ranks, but 2 .* num_nodes=2 device_num_per_node=1 "):
        Placement(1, 2, 0, 1, "127.0.0.1", 0, 0).fitted(Settings(device_num_per_node=8))


def test_ranks_on_loopback_whose_homes_differ_do_not_join(tmp_path):
    command = jobs.command("count", {"output": tmp_path}, {"steps": 1})
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = str(free_port())
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            (home := tmp_path / f"home-{rank}").mkdir()
            own = env | {
                "RANK": rank,
                "LOCAL_RANK": "0",
                "LOCAL_WORLD_SIZE": "1",
                "HOME": str(home),
            }
            ranks.append(stack.enter_context(Background(tmp_path / rank, command, env=own)))
        assert "same token. Set ONEFLOW_FACE_TOKEN" in ranks[1].ends_with(2).stderr
        ranks[0].until(lambda: "another token. Set ONEFLOW_FACE_TOKEN" in ranks[0].stderr)


def test_ranks_save_and_exit_when_torchrun_is_killed(tmp_path):
    command = torchrun(jobs.command("count", {"output": tmp_path}))
    with Background(tmp_path / "torchrun", command) as launcher:
        ranks = launcher.until(lambda: jobs.ranks_in(tmp_path, 2))
        launcher.process.kill()
        until(lambda: not any(map(alive, ranks)))
    assert (tmp_path / "saved-0").read_text() == (tmp_path / "saved-1").read_text()


@pytest.mark.usefixtures("scontrol")
def test_slurms_tasks_stop_together_and_only_the_first_prints(tmp_path):
    command = jobs.command("count", {"output": tmp_path, "master_port": free_port()})
    with ExitStack() as stack:
        first, second = srun(stack, tmp_path, command)
        first.until(lambda: jobs.ranks_in(tmp_path, 2))
        second.process.terminate()
        assert json.loads(first.ends_with(143).stdout)["outcome"] == "stopped"
        assert second.ends_with(143).stdout == ""


@pytest.mark.usefixtures("scontrol")
def test_a_task_that_dies_is_named(tmp_path):
    settings = {"output": tmp_path, "master_port": free_port()}
    with ExitStack() as stack:
        _, second = srun(
            stack, tmp_path, jobs.command("count", settings, {"faults": [(0, "kill")]})
        )
        assert "error: rank 0 on node 0 (localhost) died." in second.ends_with(1).stderr


@pytest.mark.parametrize("unknown", [None, "not in node_ips"], ids=["now", "as released"])
def test_the_config_of_a_run_on_slurms_nodes_opens_on_other_nodes(tmp_path, unknown):
    saved = json.loads(saved_text(Placement(0, 6, 0, 2, "gpu1", 0, 0).fitted(Settings())))
    if unknown:
        saved["node_ips"] = ["gpu1", unknown, unknown]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    settings = load_settings(tmp_path / "config.json", ["resume=True"])
    settings = Placement(0, 6, 0, 2, "gpu7", 0, 0).fitted(settings)
    assert (settings.num_nodes, settings.world_size, settings.node_ips[0]) == (3, 6, "gpu7")


def test_addresses_that_the_user_listed_are_kept():
    settings = Settings(num_nodes=2, node_ips=["127.0.0.2", "127.0.0.3"])
    assert Placement(0, 2, 0, 1, "gpu1", 0, 0).fitted(settings) == settings


@pytest.mark.slow
@pytest.mark.usefixtures("scontrol")
def test_a_run_on_slurms_nodes_resumes_from_its_config(tmp_path):
    run = tmp_path / "run"
    job = tiny.TINY | {"ofrecord_path": tiny.write_faces(tmp_path / "faces", 22, 2)}
    first = tiny.words(job | {"output": run, "master_port": free_port(), "max_steps": 1})
    second = ["train", run / "config.json", "resume=True", "max_steps=2"]
    for step, words in enumerate([first, second], 1):
        with ExitStack() as stack:
            tasks = srun(stack, tmp_path, [*PROGRAM, *words, "--json"])
            assert json.loads(tasks[0].ends_with(0).stdout)["step"] == step


def test_worker_python_is_named_as_having_no_effect(monkeypatch):
    warnings = []
    monkeypatch.setattr("oneflow_face.launch.placement.log.warning", warnings.append)
    for rank in range(2):
        Placement(rank, 2, rank, 2, "127.0.0.1", 0, 0).fitted(Settings(worker_python="other"))
    assert [warning.split()[0] for warning in warnings] == ["worker_python"]


def test_a_batch_script_is_not_a_rank(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "5"}.items():
        monkeypatch.setenv(name, value)
    assert outside_placement(Settings()) is None


@pytest.mark.parametrize("rank", ["first", "2"])
def test_variables_that_make_no_sense_are_refused(monkeypatch, rank):
    for name, value in {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="incomplete or wrong"):
        outside_placement(Settings())
