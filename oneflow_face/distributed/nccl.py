"""NCCL as its host sees it: its settings, and the transports that it chooses.

NCCL falls from InfiniBand to TCP without a word, and only its INFO log tells which it took.
"""

import os
import pwd
import re
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from oneflow_face.system.background import in_thread

_SYSTEM_CONF = Path("/etc/nccl.conf")
_ADAPTERS = Path("/sys/class/infiniband")
_QUIET_LEVELS = ("", "VERSION", "WARN")
_RELAY_SECONDS = 0.2
# Such as "Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA".
_ROUTE = re.compile(r" via (?:(P2P|SHM)|NET/([^/\n]+))/(.*GDRDMA)?")
_TCP = "TCP"
_NAMES = {"SHM": "shared memory", "IB": "InfiniBand", "Socket": _TCP}


def nccl_setting(name: str) -> str | None:
    """Read a setting as NCCL does: from the environment, or else from its config files."""
    if name in os.environ:
        return os.environ[name]
    files = [_SYSTEM_CONF]
    with suppress(KeyError):  # A container's user may have no entry.
        named = os.environ.get("NCCL_CONF_FILE")
        own = Path(named) if named else Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")
        files.insert(0, own)
    for file in files:
        with suppress(OSError):
            for line in file.read_text(errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return line.partition("=")[2]
    return None


@contextmanager
def watching_transports() -> Iterator[set[str]]:
    """Yield a set, and fill it at the end with the transports that this rank has connected.

    The block must hold the process's first use of NCCL, which reads its variables only once. A
    user's own INFO log or log file is left as it is, and the set then stays empty.
    """
    transports: set[str] = set()
    level = (nccl_setting("NCCL_DEBUG") or "").upper()
    if level not in _QUIET_LEVELS or nccl_setting("NCCL_DEBUG_FILE"):
        yield transports
        return
    with tempfile.NamedTemporaryFile("r", errors="replace", prefix="oneflow-face-nccl-") as file:
        if level == "WARN":
            in_thread(_relay_warnings, Path(file.name).open(errors="replace"))  # noqa: SIM115
        with _variables(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=file.name):
            yield transports
        for local, network, direct in _ROUTE.findall(file.read()):
            name = _NAMES.get(local or network, local or network)
            transports.add(f"{name} with GPUDirect RDMA" if direct else name)


def transports_text(transports: Collection[str]) -> str:
    return " and ".join(sorted(transports)) or "the transports that its own log names"


def fallback_to_tcp(transports: Collection[str]) -> str | None:
    """What to tell the user, if NCCL took TCP unasked on a node that has a faster link."""
    asked = nccl_setting("NCCL_IB_DISABLE") == "1" or nccl_setting("NCCL_NET")
    if _TCP not in transports or asked or not (adapters := _active_adapters()):
        return None
    return (
        f"NCCL sends between nodes over TCP, which is slower, although the RDMA link of "
        f"{adapters[0]} is up. NCCL needs libibverbs (or the network's plugin on "
        "LD_LIBRARY_PATH), the devices in /dev/infiniband and `ulimit -l unlimited`. "
        "NCCL_DEBUG=INFO shows what it lacks, in a log that then replaces this check. "
        "NCCL_IB_DISABLE=1 accepts TCP."
    )


def _active_adapters() -> list[str]:
    """List the active RDMA links. A container shows them even where it lacks their devices."""
    adapters = []
    for state in sorted(_ADAPTERS.glob("*/ports/*/state")):
        with suppress(OSError):
            if "ACTIVE" in state.read_text():
                adapters.append(state.parents[2].name)
    return adapters


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _relay_warnings(file: TextIO) -> NoReturn:
    """Print what NCCL_DEBUG=WARN asked for. NCCL writes to the file until the process ends."""
    while True:
        for line in file.readlines():
            if "NCCL WARN" in line:
                print(line, end="", file=sys.stderr)
        time.sleep(_RELAY_SECONDS)
