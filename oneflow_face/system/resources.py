"""The CPUs, memory and open files that a process may use, within its cgroups of version 1 or 2.

A CPU mask or a cgroup's quota may be one task's, a socket's or the whole node's, and a process
cannot tell which. So ranks compare theirs, and divide each among those that have it.
"""

import os
import re
import resource
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import TypedDict

import psutil

from oneflow_face.errors import UserError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([MGT])(i?B)?", re.IGNORECASE | re.ASCII)
_POWERS = {"M": 2, "G": 3, "T": 4}


class Allowance(TypedDict):
    host: str
    mask: list[int]
    quotas: dict[str, float]


_agreed_share: int | None = None


def own_allowance() -> Allowance:
    # Containers on one kernel have different host names, and the same CPUs.
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    host = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    return Allowance(host=host, mask=sorted(os.sched_getaffinity(0)), quotas=cpu_quotas())


def share_of(own: Allowance, everyone: Sequence[Allowance]) -> int:
    """Return how many CPUs the process with the allowance `own` gets among `everyone`.

    `everyone` includes `own`. The share is rounded down, as the kernel pauses a cgroup that exceeds
    its quota.
    """
    neighbours = [other for other in everyone if other["host"] == own["host"]]
    on_cpu = Counter(cpu for other in neighbours for cpu in other["mask"])
    in_cgroup = Counter(cgroup for other in neighbours for cgroup in other["quotas"])
    by_mask = int(sum(Fraction(1, on_cpu[cpu]) for cpu in own["mask"]))
    by_quota = [int(quota / in_cgroup[cgroup]) for cgroup, quota in own["quotas"].items()]
    return max(min([by_mask, *by_quota]), 1)


def shares_of(everyone: Sequence[Allowance]) -> list[int]:
    """Return every process's share. Equal allowances are worked out once."""
    distinct = {repr(each): each for each in everyone}
    shares = {key: share_of(own, everyone) for key, own in distinct.items()}
    return [shares[repr(each)] for each in everyone]


def agree_on_cpus(share: int) -> None:
    """Fix this process's share, once it is a rank and has heard from the others."""
    global _agreed_share
    _agreed_share = share


def rank_cpus(ranks_on_node: int = 1) -> int:
    """Return this rank's share of the CPUs. Outside a rank, divide them by `ranks_on_node`."""
    if _agreed_share:
        return _agreed_share
    own = own_allowance()
    return share_of(own, [own] * ranks_on_node)


def raise_file_limit() -> int:
    """Raise the soft limit on open files to the hard limit, and return it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def parse_size(text: str) -> int:
    """Parse a size. G and GiB are binary, and GB is decimal, as in a GPU sold as "80 GB"."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UserError(f"{text!r} is not a size. Write it like 24GiB or 512MiB.")
    base = 1000 if found[3] in ("B", "b") else 1024
    return int(float(found[1]) * base ** _POWERS[found[2].upper()])


def size_text(size: float) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:,.1f} {name}"


def host_memory(*, free_only: bool = False) -> int:
    """Return the node's memory in bytes, or its cgroup's limit if that is lower."""
    memory = psutil.virtual_memory()
    return min([memory.available if free_only else memory.total, *memory_limits()])


def room_in(folder: Path) -> int:
    """Return the bytes that fit into a folder. A RAM disk's own size is only a cap."""
    free = shutil.disk_usage(folder).free
    in_memory = file_system_of(folder) in ("tmpfs", "ramfs")
    return min(free, psutil.virtual_memory().available) if in_memory else free


def file_system_of(folder: Path) -> str | None:
    """Return the type of the innermost mount that holds the folder."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = folder.resolve()
    return next((types[parent] for parent in (path, *path.parents) if parent in types), None)


def memory_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limit of each cgroup that holds this process, in bytes."""
    limits = []
    for folder, version in _cgroup_folders("memory", root):
        file = "memory.limit_in_bytes" if version == 1 else "memory.max"
        with suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int((folder / file).read_text()))
    return limits


def cpu_quotas(root: Path = Path("/")) -> dict[str, float]:
    """Return each cgroup's quota in CPUs. The key is its inode, as containers see other paths."""
    quotas = {}
    for folder, version in _cgroup_folders("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
            quota, period = (int(n) for file in files for n in (folder / file).read_text().split())
            if quota > 0:
                quotas[str(folder.stat().st_ino)] = quota / period
    return quotas


def _cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Yield the folders of this process's cgroup and its parents, with the cgroup version."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Controllers that share a mount, as cpu,cpuacct do, each have a link to it.
        mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(name[1:])
        for group in (own, *own.parents):
            yield mount / group, 1 if controllers else 2
