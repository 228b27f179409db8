"""Launchers that set RANK, WORLD_SIZE and MASTER_ADDR, but not all that torchrun sets."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import RankLostError, UserError
from oneflow_face.launch import placement
from tests.distributed.threads import PATIENCE, free_port
from tests.launch import jobs
from tests.launch.cluster import ADDRESSES, two_nodes
from tests.launch.running import Background

# An address of this machine that says nothing of where the other ranks are.
MASTER = "127.0.0.2"


def slurm(rank, tasks, nodes, local_rank):
    counts = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes}
    return counts | {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank}


def place(rank, size, timeout=PATIENCE, **variables):
    env = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": MASTER} | variables
    env = {name: str(value) for name, value in env.items()}
    found = placement._read_placement(Settings(connect_timeout=timeout), env)
    return found.local_rank, found.local_size, found.address


@pytest.fixture
def ranks_on(monkeypatch):
    """Each rank is a thread with a host name of its own. Returns their futures."""
    own = threading.local()
    monkeypatch.setattr(placement.socket, "gethostname", lambda: own.host)

    def start(hosts, local_ranks):
        def be(rank):
            own.host = hosts[rank]
            told = {"LOCAL_RANK": local_ranks[rank]} if local_ranks else {}
            return place(rank, len(hosts), MASTER_PORT=port, **told)

        port = free_port() - placement.CONTROL_OFFSET
        with ThreadPoolExecutor(len(hosts)) as pool:
            return [pool.submit(be, rank) for rank in range(len(hosts))]

    return start


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCAL_RANK": 1} | slurm(3, 4, 2, 1), (1, 2, MASTER)),
        (slurm(3, 4, 2, 0) | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, (0, 2, MASTER)),
        (slurm(3, 4, 1, 3), (3, 4, "127.0.0.1")),
        ({"PET_NNODES": 4, "PET_NPROC_PER_NODE": "auto"}, (0, 1, MASTER)),
        ({"LOCAL_WORLD_SIZE": 2}, (1, 2, MASTER)),
        ({"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2} | slurm(1, 2, 2, 0), (1, 2, MASTER)),
        ({"MASTER_ADDR": "localhost"}, (3, 4, "127.0.0.1")),
    ],
    ids=["enroot", "Slurm", "one node", "Kubeflow", "no LOCAL_RANK", "srun torchrun", "loopback"],
)
def test_other_variables_say_how_many_ranks_share_a_node(variables, expected):
    assert place(3, 4, **variables) == expected


@pytest.mark.parametrize(
    ("hosts", "told", "local_ranks", "local_size"),
    [
        ("abc", None, [0, 0, 0], 1),
        ("aabb", None, [0, 1, 0, 1], 2),
        ("abab", None, [0, 0, 1, 1], 2),
        ("aabb", [1, 0, 1, 0], [1, 0, 1, 0], 2),
        ("aa", [0, 0], [0, 0], 1),
        ("aa", None, [0, 1], 2),
    ],
)
def test_the_ranks_are_asked_where_no_variable_says(ranks_on, hosts, told, local_ranks, local_size):
    address = "127.0.0.1" if local_size == len(hosts) else MASTER
    found = [future.result() for future in ranks_on(hosts, told)]
    assert found == [(local_rank, local_size, address) for local_rank in local_ranks]


@pytest.mark.parametrize(("hosts", "told"), [("aaab", None), ("aabb", [0, 2, 0, 2])])
def test_every_rank_refuses_unequal_nodes(ranks_on, hosts, told):
    for future in ranks_on(hosts, told):
        with pytest.raises(UserError, match="same number of ranks on every node"):
            future.result()


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(RankLostError, match=f"rank 1 did not answer at {MASTER}"):
        place(0, 2, timeout=0.2, MASTER_PORT=free_port() - placement.CONTROL_OFFSET)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"PET_NNODES": 2}, "torchrun -m oneflow_face"),
        (slurm(0, 4, 3, 0), "--ntasks-per-node"),
        (slurm(0, 4, 2, 0) | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, "--ntasks-per-node"),
    ],
)
def test_launches_that_cannot_work_are_refused_at_once(variables, remedy):
    with pytest.raises(UserError, match=remedy):
        place(0, 4, **variables)


def test_ranks_without_an_address_do_not_each_start_a_job(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2"})
    with pytest.raises(UserError, match="need MASTER_ADDR"):
        placement.outside_placement(Settings())


@pytest.mark.slow
@pytest.mark.parametrize("told", [True, False], ids=["LOCAL_RANK", "no LOCAL_RANK"])
def test_two_nodes_find_each_other(tmp_path, told):
    with two_nodes(tmp_path) as cluster, ExitStack() as stack:
        ranks = []
        for rank in range(4):
            env = {"RANK": str(rank), "WORLD_SIZE": "4", "MASTER_ADDR": ADDRESSES[0]}
            env |= {"LOCAL_RANK": str(rank % 2)} if told else {}
            command = ["ip", "netns", "exec", cluster.namespaces[rank // 2]]
            command += jobs.command("describe", {})
            process = Background(tmp_path / f"rank-{rank}", command, env=os.environ | env)
            ranks.append(stack.enter_context(process))
        first, *_ = [process.ends_with(0) for process in ranks]
    result = json.loads(first.stdout.splitlines()[-1])
    assert result["ranks"] == [[0, 0, 2], [1, 1, 2], [2, 0, 2], [3, 1, 2]]
    assert result["settings"]["num_nodes"] == 2
    assert "4 ranks, 2 on each node (from asking the ranks)" in first.stderr
