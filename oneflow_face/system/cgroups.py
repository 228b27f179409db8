"""The limits that this process's cgroup and those above it set, in version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limits(root: Path = Path("/")) -> list[int]:
    """In bytes."""
    limits = []
    for folder, version in _folders("memory", root):
        file = "memory.limit_in_bytes" if version == 1 else "memory.max"
        with suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int((folder / file).read_text()))
    return limits


def cpu_quotas(root: Path = Path("/")) -> dict[str, float]:
    """In CPUs, by the cgroup's inode: containers on one host see different paths for it."""
    quotas = {}
    for folder, version in _folders("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
            quota, period = (int(n) for file in files for n in (folder / file).read_text().split())
            if quota > 0:
                quotas[str(folder.stat().st_ino)] = quota / period
    return quotas


def _folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Each with its version. In a container, the top one may be its own and the only one there."""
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
