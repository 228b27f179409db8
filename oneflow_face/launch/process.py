"""Setting a rank's process up, before a framework is loaded."""

import ctypes
import os
import pwd
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

from oneflow_face.ranks.group import Group
from oneflow_face.system.cpus import agree_on_cpus, own_allowance, rank_cpus

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_SYSTEM_NCCL_CONF = Path("/etc/nccl.conf")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Mapping them afresh each step can cost more than the maths.

    A user's own MALLOC_ variables win.
    """
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)


def share_cpus(group: Group) -> None:
    """All ranks call this together. It sizes the thread pools, unless OMP_NUM_THREADS is set."""
    everyone = group.share(own_allowance())
    agree_on_cpus(everyone[group.rank], everyone)
    os.environ.setdefault("OMP_NUM_THREADS", str(rank_cpus()))


def choose_interface(*addresses: str) -> None:
    """Point gloo and NCCL at the interface of the first of these addresses that is this node's.

    Loopback comes last. The user's variables win, and so do NCCL's own files.
    """
    interfaces = {
        entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries
    }
    own = [address for address in addresses if address in interfaces]
    if own:
        name = interfaces[min(own, key=lambda address: ip_address(address).is_loopback)]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        # NCCL lets any variable beat its files.
        if not _set_in_nccl_conf("NCCL_SOCKET_IFNAME"):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _set_in_nccl_conf(variable: str) -> bool:
    """Whether a file that NCCL reads sets it. As in NCCL, the home folder is not $HOME's."""
    files = [_SYSTEM_NCCL_CONF]
    with suppress(KeyError):  # A container's user may have no entry.
        named = os.environ.get("NCCL_CONF_FILE")
        files.append(Path(named) if named else Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf"))
    lines: list[str] = []
    for file in files:
        with suppress(OSError):
            lines += file.read_text(errors="replace").splitlines()
    return any(line.startswith(f"{variable}=") for line in lines)
