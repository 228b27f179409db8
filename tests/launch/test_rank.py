import json
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from oneflow_face.distributed import nccl
from oneflow_face.launch import rank
from tests.distributed.threads import free_port
from tests.launch import jobs
from tests.launch.running import Background


def test_a_mask_that_is_one_tasks_is_not_divided_again(tmp_path):
    """Two tasks of Slurm's, bound to 6 CPUs each on a larger machine than this."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "first = 6 * int(os.environ['SLURM_PROCID'])\n"
        "os.sched_getaffinity = lambda _: set(range(first, first + 6))\n"
        "import oneflow_face.system.resources as resources\n"
        "resources.cpu_quotas = dict\n"
    )
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    env |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    env["PYTHONPATH"] += os.pathsep + str(tmp_path)
    command = jobs.command("cpus", {"master_port": free_port()})
    with ExitStack() as stack:
        first, _ = (
            stack.enter_context(
                Background(tmp_path / n, command, env=env | {"SLURM_PROCID": n, "SLURM_LOCALID": n})
            )
            for n in "01"
        )
        assert json.loads(first.ends_with(0).stdout)["ranks"] == [[6, "6"], [6, "6"]]


@pytest.mark.parametrize(
    ("file", "line", "variables", "expected"),
    [
        ("system.conf", "NCCL_SOCKET_IFNAME=ib0", {}, None),
        ("system.conf", "NCCL_SOCKET_IFNAME=ib0", {"NCCL_CONF_FILE": "absent"}, None),
        (".nccl.conf", "NCCL_SOCKET_IFNAME==ib0", {}, None),
        ("named.conf", "NCCL_SOCKET_IFNAME=ib0", {"NCCL_CONF_FILE": "named.conf"}, None),
        (".nccl.conf", "NCCL_SOCKET_IFNAME=ib0", {"NCCL_CONF_FILE": "absent"}, "=lo"),
        ("system.conf", "#NCCL_SOCKET_IFNAME=ib0", {}, "=lo"),
        ("system.conf", "", {"NCCL_SOCKET_IFNAME": "eth1"}, "eth1"),
    ],
)
def test_nccls_files_beat_our_interface(tmp_path, monkeypatch, file, line, variables, expected):
    (tmp_path / file).write_text(f"NCCL_DEBUG=WARN\n{line}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nccl, "_SYSTEM_CONF", tmp_path / "system.conf")
    monkeypatch.setattr(nccl.pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environ := dict(variables))
        rank.choose_interface("127.0.0.1")
    assert (environ.get("NCCL_SOCKET_IFNAME"), environ["GLOO_SOCKET_IFNAME"]) == (expected, "lo")
