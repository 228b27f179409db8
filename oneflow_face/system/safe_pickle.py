"""Unpickling that calls only what it is allowed to, and believes no length in the file."""

import io
import itertools
import pickle
import pickletools
from collections.abc import Mapping
from typing import Any, BinaryIO

from oneflow_face.errors import UserError

Allowed = Mapping[tuple[str, str], Any]

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_DAMAGE = (
    pickle.UnpicklingError,
    ArithmeticError,
    AttributeError,
    BufferError,
    EOFError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def read_pickle(file: BinaryIO, allowed: Allowed, name: str, encoding: str = "bytes") -> Any:
    """Load the pickle that starts at the position of the seekable `file`.

    `allowed` gives the object that stands for each (module, name); the file can reach no other.
    Errors call the file `name`. `encoding` is for the strings of Python 2.
    """
    start = file.tell()
    end = file.seek(0, io.SEEK_END)
    try:
        file.seek(start)
        _check_lengths(file, end)
        file.seek(start)
        return _Unpickler(file, allowed, name, encoding).load()
    except _DAMAGE as error:
        raise UserError(
            f"{name} is not a whole pickle of the expected kind: {error}. "
            "Check the path, or fetch the file again."
        ) from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, allowed: Allowed, name: str, encoding: str) -> None:
        super().__init__(file, encoding=encoding)
        self._allowed = allowed
        self._name = name

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._allowed:
            wanted = f"{module}.{name}"[:100]
            raise UserError(
                f"{self._name} asks for the Python object {wanted!r}. That could run code, so "
                "the file is not loaded. Save it again with plain data only."
            )
        return self._allowed[module, name]


def _check_lengths(file: BinaryIO, end: int) -> None:
    """Walk the opcodes, because the unpickler allocates what a length or memo index claims."""
    offset = frame_end = file.tell()
    for count in itertools.count():
        opcode = _OPCODES.get(file.read(1))
        if opcode is None:
            found = "it ends early" if offset >= end else "there is an unknown instruction"
            raise ValueError(f"{found} at offset {offset}")
        if opcode.name == "STOP":
            return
        argument, claimed = _read_argument(file, opcode)
        after = file.tell()
        if opcode.name == "FRAME":
            frame_end = after + int.from_bytes(argument, "little")
        elif offset < frame_end < after + claimed:
            raise ValueError(f"the item at offset {offset} runs past its frame")
        if max(after + claimed, frame_end) > end:
            raise ValueError(f"the item at offset {offset} runs past the end, at {end}")
        if opcode.name in ("PUT", "LONG_BINPUT"):
            index = int(argument) if opcode.name == "PUT" else int.from_bytes(argument, "little")
            if index > count:
                raise ValueError(f"the memo index at offset {offset} is impossible")
        offset = file.seek(claimed, io.SEEK_CUR) if claimed else after


def _read_argument(file: BinaryIO, opcode: pickletools.OpcodeInfo) -> tuple[bytes, int]:
    """Return an opcode's argument, and the number of bytes that it says will follow."""
    if opcode.arg is None:
        return b"", 0
    if opcode.arg.n >= 0:
        return file.read(opcode.arg.n), 0
    if opcode.arg.n == pickletools.UP_TO_NEWLINE:
        if opcode.name in ("GLOBAL", "INST"):
            file.readline()
        return file.readline(), 0
    return b"", int.from_bytes(file.read(_LENGTH_WIDTHS[opcode.arg.n]), "little")
