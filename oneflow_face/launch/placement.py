"""A rank's number, node and rendezvous, from the variables of torchrun or Slurm."""

import logging
import os
import re
import socket
import subprocess
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import psutil

from oneflow_face.config.settings import LaunchSettings, Settings
from oneflow_face.distributed.rendezvous import Rendezvous
from oneflow_face.distributed.token import shared_token
from oneflow_face.errors import UserError
from oneflow_face.launch.spec import CONTROL_OFFSET, DEFAULT_PORT, ENGINE_OFFSET, has_unknown_nodes

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1", "localhost", "::1"
_RANK_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR"}
_EQUAL_NODES = "Start the same number of ranks on every node."


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    control_port: int
    engine_port: int
    """0 is any free port."""

    def fitted(self, settings: LaunchSettings) -> LaunchSettings:
        """Return the settings with the counts that the ranks were really started with."""
        nodes, spare = divmod(self.size, self.local_size)
        if spare:
            raise UserError(
                f"{self.size} ranks do not make whole nodes of {self.local_size}. {_EQUAL_NODES}"
            )
        # A count of 1 is the default, which leaves it to the launcher.
        per_node_agrees = settings.device_num_per_node in (1, self.local_size)
        agrees = per_node_agrees and settings.num_nodes in (1, nodes)
        if not agrees and settings.world_size != self.size:
            # A job that may resume goes on with the nodes that there are, and with its own recipe.
            if per_node_agrees and isinstance(settings, Settings) and settings.resume:
                asked = settings.changed(device_num_per_node=self.local_size)
                return self.fitted(settings.changed(num_nodes=1).keeping_batch(asked.global_batch))
            raise UserError(
                f"the settings ask for {settings.world_size} ranks, but {self.size} were started. "
                "Start one task for each rank, or add "
                f"num_nodes={nodes} device_num_per_node={self.local_size} to go on with these."
            )
        if self.rank == 0 and settings.worker_python:
            log.warning("worker_python has no effect on ranks that torchrun or Slurm has started.")
        # A list with unknown nodes is from an earlier run's config.json, so its node 0 is stale.
        listed = settings.num_nodes == nodes and not has_unknown_nodes(settings)
        addresses = settings.node_ips if listed else (self.address,)
        return settings.with_nodes(nodes, device_num_per_node=self.local_size, node_ips=addresses)


class MustAskError(Exception):
    """Only the other ranks can tell how many share a node."""


def outside_launcher() -> str | None:
    """Name the launcher that has started this process as a rank, if there is one."""
    if os.environ.keys() >= _RANK_VARIABLES:
        return "torchrun or a launcher like it"
    return "Slurm" if os.environ.get("SLURM_STEP_NUM_TASKS", "1") not in ("0", "1") else None


def outside_placement(settings: LaunchSettings, *, may_ask: bool = True) -> Placement | None:
    """Read this rank's placement, or return None if no outside launcher has started it.

    Where no variable says how many ranks share a node, this waits for the other ranks.
    """
    try:
        return _read_placement(settings, os.environ, may_ask)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"the variables of torchrun or Slurm are set, but incomplete or wrong: {error}. "
            "Unset RANK and SLURM_STEP_NUM_TASKS to let oneflow-face start the ranks."
        ) from None


def _read_placement(
    settings: LaunchSettings, env: Mapping[str, str], may_ask: bool = True
) -> Placement | None:
    if env.keys() >= _RANK_VARIABLES:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        if not 0 <= rank < size:
            raise ValueError(f"rank {rank} of {size}")
        local_rank, local_size = _place_on_node(settings, env, rank, size, may_ask)
    elif int(env.get("SLURM_STEP_NUM_TASKS", 0)) > 1:
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        local_rank, local_size = int(env["SLURM_LOCALID"]), _slurm_tasks_per_node(env)
    elif "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("RANK and WORLD_SIZE need MASTER_ADDR, the address of rank 0")
    else:
        return None
    if not (0 <= rank < size and 0 <= local_rank < local_size):
        raise ValueError(f"rank {rank} of {size}, and {local_rank} of {local_size} on its node")
    one_node = size == local_size
    port = _master_port(settings, env, one_node=one_node)
    return Placement(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        address="127.0.0.1" if one_node else env.get("MASTER_ADDR") or _first_slurm_node(),
        control_port=port + CONTROL_OFFSET,
        engine_port=0 if one_node else port + ENGINE_OFFSET,
    )


def _master_port(settings: LaunchSettings, env: Mapping[str, str], *, one_node: bool) -> int:
    # Slurm jobs that share a node get different ports.
    spread = 3 * (int(env.get("SLURM_JOB_ID", 0)) % 1000) if one_node else 0
    return settings.master_port or int(env.get("MASTER_PORT", DEFAULT_PORT + spread))


def _place_on_node(
    settings: LaunchSettings, env: Mapping[str, str], rank: int, size: int, may_ask: bool
) -> tuple[int, int]:
    """Find the local rank and the local size. Of the usual launchers, only torchrun sets both."""
    local_rank = int(env["LOCAL_RANK"]) if "LOCAL_RANK" in env else None
    # A Slurm task may have started ranks of its own, and then Slurm's counts are not theirs.
    task = int(env.get("SLURM_PROCID", -1)), int(env.get("SLURM_STEP_NUM_TASKS", 0))
    slurm = task == (rank, size)
    if local_rank is None and slurm:
        local_rank = int(env["SLURM_LOCALID"])
    if "LOCAL_WORLD_SIZE" in env:
        source, local_size = "LOCAL_WORLD_SIZE", int(env["LOCAL_WORLD_SIZE"])
    elif slurm:
        source, local_size = "Slurm's variables", _slurm_tasks_per_node(env)
    elif local_rank is None and env.get("PET_NNODES", "").isdecimal():
        # Kubeflow's RANK counts pods, while its WORLD_SIZE is pods times nprocPerNode.
        if int(env["PET_NNODES"]) != size:
            raise UserError(
                f"WORLD_SIZE is {size}, but each of the {env['PET_NNODES']} pods (PET_NNODES) has "
                "started one process. Make the pods' command `torchrun -m oneflow_face ...`."
            )
        source, local_size = "PET_NNODES", 1
    elif size == 1 or env["MASTER_ADDR"] in _LOOPBACK:
        source, local_size = f"MASTER_ADDR={env['MASTER_ADDR']}", size
    elif not may_ask:
        raise MustAskError(f"rank {rank} of {size}")
    else:
        source = "asking the ranks"
        local_rank, local_size = _ask_ranks(settings, env, rank, size, local_rank)
    if rank == 0 and size > 1 and not {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= env.keys():
        numbering = ", numbered node by node" if local_rank is None else ""
        log.info("%d ranks, %d on each node%s (from %s).", size, local_size, numbering, source)
    return rank % local_size if local_rank is None else local_rank, local_size


def _ask_ranks(
    settings: LaunchSettings, env: Mapping[str, str], rank: int, size: int, local_rank: int | None
) -> tuple[int, int]:
    """All ranks connect to MASTER_ADDR, and compare their LOCAL_RANKs or else their hosts."""
    # Containers may share a host name and yet have networks of their own.
    addresses = sorted(entry.address for link in psutil.net_if_addrs().values() for entry in link)
    host = f"{socket.gethostname()} {addresses}"
    port = _master_port(settings, env, one_node=False) + CONTROL_OFFSET
    names = [f"rank {number}" for number in range(size)]
    address, timeout = env["MASTER_ADDR"], settings.connect_timeout
    rendezvous = Rendezvous("processes", address, port, names, timeout, token=shared_token())
    with closing(rendezvous.join(rank)[0]) as group:
        local_ranks = group.all_reduce_object([host, local_rank], _local_ranks)
    counts = Counter(local_ranks)
    if counts != dict.fromkeys(range(len(counts)), size // len(counts)):
        raise UserError(
            f"the ranks' places on their nodes are {local_ranks}, which do not make equal nodes. "
            f"{_EQUAL_NODES}"
        )
    return local_ranks[rank], len(counts)


def _local_ranks(said: list[tuple[str, int | None]]) -> list[int | None]:
    """Take the ranks' own local ranks, or number them host by host unless all have one."""
    hosts, given = zip(*said, strict=True)
    if None not in given:
        return list(given)
    return [hosts[:number].count(own) for number, own in enumerate(hosts)]


def _slurm_tasks_per_node(env: Mapping[str, str]) -> int:
    tasks, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
    listed = env.get("SLURM_STEP_TASKS_PER_NODE", "")  # Such as 4(x2),1
    if tasks % nodes or len(set(re.sub(r"\(x\d+\)", "", listed).split(","))) > 1:
        raise UserError(
            f"Slurm has spread {tasks} tasks unevenly over {nodes} nodes. Use --ntasks-per-node."
        )
    return tasks // nodes


def _first_slurm_node() -> str:
    """Find the first node's NodeAddr, as its name in Slurm need not be a host name."""

    def show(*words: str) -> str:
        command = ["scontrol", "show", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    try:
        name = show("hostnames", os.environ.get("SLURM_STEP_NODELIST", "")).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise UserError(f"cannot find Slurm's first node ({error}). Set MASTER_ADDR.") from error
    with suppress(subprocess.CalledProcessError):  # A site may hide its nodes from users.
        if found := re.search(r"\bNodeAddr=(\S+)", show("node", name)):
            return found[1]
    return name
