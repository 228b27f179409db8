"""Finding each image and its label in a `.rec` file, in one sequential pass.

Writers keep the magic number out of aligned payload words, so NumPy can find a block's records
by it. Whatever does not chain up that way is read by the record reader, which names any damage.
"""

import os
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from oneflow_face.data.formats.labels import MAX_LABEL, checked_label
from oneflow_face.data.formats.recordio.records import (
    CHUNK,
    HEADER,
    LENGTH_BITS,
    MAGIC,
    read_sample,
)

_BLOCK_BYTES = 4 << 20
_SCALAR_HEAD = CHUNK.size + HEADER.size

# (record offset, bytes before the image, image length, label); see Records.
_Rows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Records:
    """The images of a `.rec` file, in file order."""

    starts: np.ndarray
    heads: np.ndarray
    """Bytes from the record's start to its image; 0 where the record is stored in pieces."""
    lengths: np.ndarray
    labels: np.ndarray
    metadata: np.ndarray
    """The starts of the records that hold a label array and no image."""


def scan_records(path: Path, advance: Callable[[int], object] = lambda count: None) -> Records:
    """Scan the file, calling `advance` with each count of bytes done."""
    # Arrays grow in place, so the table is never held twice.
    columns, metadata = [array(code) for code in "qiii"], array("q")
    with path.open("rb", buffering=0) as file:
        for starts, heads, lengths, labels in _scan(file, advance):
            is_image = (lengths > 0) | (heads == _SCALAR_HEAD)
            metadata.frombytes(starts[~is_image].tobytes())
            rows = [column[is_image] for column in (starts, heads, lengths, labels)]
            _check_labels(path, rows[0], rows[3].astype(np.float64))
            for column, values in zip(columns, rows, strict=True):
                column.frombytes(values.astype(column.typecode).tobytes())
    return Records(*(np.asarray(column) for column in (*columns, metadata)))


def _scan(file: BinaryIO, advance: Callable[[int], object]) -> Iterator[_Rows]:
    size, at = os.fstat(file.fileno()).st_size, 0
    buffer = np.empty(min(_BLOCK_BYTES, size) // 4 + 1, "<u4")
    while at < size:
        base, filled = at, os.preadv(file.fileno(), [buffer.data], at)
        (starts, *rest), ends = _whole_records(buffer[: filled // 4], base)
        run_ends = np.flatnonzero(ends != np.append(starts[1:], -1)) + 1
        while at < min(size, base + max(filled, 1)):
            first = int(np.searchsorted(starts, at))
            if first < len(starts) and starts[first] == at:
                run = slice(first, run_ends[np.searchsorted(run_ends, first, side="right")])
                yield starts[run], rest[0][run], rest[1][run], rest[2][run]
                at = int(ends[run][-1])
            else:
                row, at = _one_record(file, at)
                yield row
        advance(at - base)


def _whole_records(words: np.ndarray, base: int) -> tuple[_Rows, np.ndarray]:
    """Everything in the block that looks like a sound one-piece record, and where each ends."""
    marks = np.flatnonzero(words == MAGIC)
    length, count = (words.take(marks + word, mode="clip").astype(np.int64) for word in (1, 2))
    labels = words.take(marks + np.where(count > 0, 8, 3), mode="clip").view("<f4")
    header = HEADER.size + 4 * count
    ends = marks + 2 + (length + 3) // 4
    sound = (length >> LENGTH_BITS == 0) & (length >= header) & (ends <= len(words))
    rows = base + 4 * marks[sound], CHUNK.size + header[sound], (length - header)[sound]
    return (*rows, labels[sound]), base + 4 * ends[sound]


def _one_record(file: BinaryIO, offset: int) -> tuple[_Rows, int]:
    count, label, image, following = read_sample(file, offset)
    word = CHUNK.unpack(os.pread(file.fileno(), CHUNK.size, offset))[1]
    head = 0 if word >> LENGTH_BITS else _SCALAR_HEAD + 4 * count
    offsets = np.array([offset], np.int64)
    return (offsets, np.array([head]), np.array([len(image)]), np.array([label])), following


def _check_labels(path: Path, starts: np.ndarray, labels: np.ndarray) -> None:
    sound = (labels >= 0) & (labels <= MAX_LABEL) & (labels == np.floor(labels))
    if not sound.all():
        row = np.argmin(sound)
        checked_label(labels[row], f"{path}, offset {starts[row]}")
