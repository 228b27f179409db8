"""The file that each packed image came from: `train.paths` beside `train`, and so on.

Paths are compressed in small blocks, so that any one is read without the rest.
"""

import logging
import os
import struct
import weakref
import zlib
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.system import atomic

log = logging.getLogger(__name__)

SUFFIX = ".paths"

_FORMAT = b"oneflow-face paths "
_FIRST_LINE = _FORMAT + b"1\n"
_FOOTER = struct.Struct("<qI")
_BLOCK = 64
_MAX_BLOCK_BYTES = 1 << 20

Lengths = Sequence[int] | np.ndarray


def paths_file(packed: Path) -> Path:
    """Return the paths file that belongs to a folder of parts, a `.rec` or a `.bin`."""
    return packed.with_name(packed.name + SUFFIX)


def is_paths_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_FIRST_LINE)) == _FIRST_LINE


def write_paths(packed: Path, paths: Iterable[str], lengths: Lengths) -> None:
    """Write each image's path, or "" for none. The images' `lengths` tie the file to them."""
    remaining, offsets = iter(paths), array("q", [len(_FIRST_LINE)])
    with atomic.replacing(paths_file(packed)) as temporary, temporary.open("wb") as file:
        file.write(_FIRST_LINE)
        while block := list(islice(remaining, _BLOCK)):
            text = "\0".join(block).encode(errors="surrogateescape")
            offsets.append(offsets[-1] + file.write(zlib.compress(text)))
        file.write(np.asarray(offsets, "<i8").tobytes() + _footer(lengths))


class SourcePaths:
    """The paths in a paths file, by row. Any thread may read them."""

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count, self._file = path, count, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        blocks = -(-count // _BLOCK)
        self._table = os.fstat(self._file).st_size - _FOOTER.size - 8 * (blocks + 1)
        self._block = lru_cache(256)(self._read_block)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> str:
        if not 0 <= row < self._count:
            raise IndexError(row)
        return self._block(row // _BLOCK)[row % _BLOCK]

    def _read_block(self, number: int) -> list[str]:
        try:
            start, end = struct.unpack("<qq", os.pread(self._file, 16, self._table + 8 * number))
            packed = os.pread(self._file, min(end - start, _MAX_BLOCK_BYTES), start)
            stream = zlib.decompressobj()
            paths = stream.decompress(packed, _MAX_BLOCK_BYTES).decode(errors="surrogateescape")
            block = paths.split("\0")
            if stream.eof and len(block) == min(_BLOCK, self._count - number * _BLOCK):
                return block
        except (OSError, OverflowError, ValueError, struct.error, zlib.error):
            pass
        raise UserError(
            f"{self._path} is damaged. Copy it again, or remove it to name images by number."
        )


def read_paths(packed: Path, lengths: Lengths) -> SourcePaths | None:
    """Return the paths that were stored for images of these lengths, or None."""
    if not (path := paths_file(packed)).is_file():
        return None
    with path.open("rb") as file:
        first_line = file.readline(64)
        file.seek(max(0, path.stat().st_size - _FOOTER.size))
        footer = file.read()
    if first_line == _FIRST_LINE and footer == _footer(lengths):
        return SourcePaths(path, len(lengths))
    if first_line != _FIRST_LINE and first_line.startswith(_FORMAT):
        raise UserError(
            f"{path} is from a later release. Upgrade oneflow-face, or remove the file."
        )
    log.warning("%s is cut short or belongs to other images, so it is not used.", path)
    return None


def _footer(lengths: Lengths) -> bytes:
    return _FOOTER.pack(len(lengths), zlib.crc32(np.ascontiguousarray(lengths, "<i4").data))
