"""How many CPUs a process may keep busy.

A CPU mask or a cgroup's quota may be one task's, a socket's or the whole node's, and a process
cannot tell which. So ranks compare theirs, and divide each among those that have it.
"""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TypedDict

from oneflow_face.system.cgroups import cpu_quotas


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
    """`everyone` includes `own`. Rounded down, as the kernel pauses a cgroup over its quota."""
    neighbours = [other for other in everyone if other["host"] == own["host"]]
    on_cpu = Counter(cpu for other in neighbours for cpu in other["mask"])
    in_cgroup = Counter(cgroup for other in neighbours for cgroup in other["quotas"])
    by_mask = int(sum(Fraction(1, on_cpu[cpu]) for cpu in own["mask"]))
    by_quota = [int(quota / in_cgroup[cgroup]) for cgroup, quota in own["quotas"].items()]
    return max(min([by_mask, *by_quota]), 1)


def agree_on_cpus(own: Allowance, everyone: Sequence[Allowance]) -> None:
    """Fix this process's share, once it is a rank and has heard from the others."""
    global _agreed_share
    _agreed_share = share_of(own, everyone)


def rank_cpus(ranks_on_node: int = 1) -> int:
    """In a rank, its agreed share. Elsewhere, what each of that many children would get."""
    if _agreed_share:
        return _agreed_share
    own = own_allowance()
    return share_of(own, [own] * ranks_on_node)
