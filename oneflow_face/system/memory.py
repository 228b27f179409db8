"""How much memory a rank may use here, and sizes as people write them."""

import re

import psutil

from oneflow_face.errors import UserError
from oneflow_face.system.cgroups import memory_limits

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([MGT])(?:i?B)?", re.IGNORECASE | re.ASCII)
_UNITS = {"M": 2**20, "G": 2**30, "T": 2**40}


def parse_size(text: str) -> int:
    """GB means GiB, as it does on the box of a GPU."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UserError(f"{text!r} is not a size. Write it like 24GiB or 512MiB.")
    return int(float(found[1]) * _UNITS[found[2].upper()])


def size_text(size: float) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:,.1f} {name}"


def host_memory(*, free_only: bool = False) -> int:
    """The node's memory, or its cgroup's limit if that is lower."""
    memory = psutil.virtual_memory()
    return min([memory.available if free_only else memory.total, *memory_limits()])
