"""Reading, scanning and writing a `.rec` file.

Writers keep the magic number out of aligned payload words, so a scan finds a block's records by
it with NumPy. Whatever does not chain up that way goes to `read_record`, which names any damage.
"""

import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from oneflow_face.data.formats.labels import MAX_LABEL, MAX_RECORD_BYTES, checked_label
from oneflow_face.errors import UserError
from oneflow_face.system import atomic

MAGIC = 0xCED7230A
LENGTH_BITS = 29
CHUNK = struct.Struct("<II")  # magic, kind << 29 | length
HEADER = struct.Struct("<IfQQ")  # length of the label array, scalar label, id, id2
EXACT_LABELS = 2**24  # float32 skips whole numbers beyond this

_MAGIC_BYTES = struct.pack("<I", MAGIC)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)

_BLOCK_BYTES = 4 << 20
_SCALAR_HEAD = CHUNK.size + HEADER.size

# (record offset, bytes before the image, image length, label); see Records.
_Rows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def read_record(file: BinaryIO, offset: int) -> tuple[bytes, int]:
    """Return the payload of the record at `offset`, its pieces joined, and the next offset."""
    payload, at = bytearray(), offset
    while True:
        head = os.pread(file.fileno(), CHUNK.size, at)
        if len(head) < CHUNK.size:
            raise _damage(file, offset, "the file ends inside a record")
        magic, word = CHUNK.unpack(head)
        kind, length = divmod(word, 1 << LENGTH_BITS)
        expected = (_WHOLE, _FIRST) if at == offset else (_MIDDLE, _LAST)
        if magic != MAGIC or kind not in expected:
            raise _damage(file, at, f"found the bytes {head.hex(' ')} where a record should start")
        if len(payload) + length > MAX_RECORD_BYTES:
            problem = f"a record claims {length} bytes, over the limit of {MAX_RECORD_BYTES:,}"
            raise _damage(file, at, problem)
        # A read allocates all that it is asked for, however little the file has.
        if length > (left := os.fstat(file.fileno()).st_size - at - CHUNK.size):
            raise _damage(file, at, f"a record of {length} bytes is cut short after {left}")
        payload += os.pread(file.fileno(), length, at + CHUNK.size)
        at += CHUNK.size + length + -length % 4
        if kind in (_WHOLE, _LAST):
            return bytes(payload), at
        payload += _MAGIC_BYTES


def read_sample(file: BinaryIO, offset: int) -> tuple[int, float, bytes, int]:
    """Return a record's label-array length, first label and image, and the next offset."""
    payload, following = read_record(file, offset)
    count = int.from_bytes(payload[:4], "little")
    if len(payload) < HEADER.size + 4 * count:
        raise _damage(file, offset, f"a record of {len(payload)} bytes is shorter than its header")
    (label,) = struct.unpack_from("<f", payload, HEADER.size if count else 4)
    return count, label, payload[HEADER.size + 4 * count :], following


def _damage(file: BinaryIO, offset: int, problem: str) -> UserError:
    return UserError(
        f"{file.name}, offset {offset}: {problem}. The file is truncated, damaged or not "
        "RecordIO; download or copy it again."
    )


def encode_record(payload: bytes) -> bytes:
    """Encode a record as it lies in the file. The payload is cut at each aligned magic number."""
    cuts, at = [-4], payload.find(_MAGIC_BYTES)
    while at >= 0:
        if at % 4 == 0:
            cuts.append(at)
        at = payload.find(_MAGIC_BYTES, at + 1)
    pieces = [payload[a + 4 : b] for a, b in pairwise([*cuts, len(payload)])]
    kinds = [_WHOLE] if len(pieces) == 1 else [_FIRST, *[_MIDDLE] * (len(pieces) - 2), _LAST]
    return b"".join(
        CHUNK.pack(MAGIC, kind << LENGTH_BITS | len(piece)) + piece + bytes(-len(piece) % 4)
        for kind, piece in zip(kinds, pieces, strict=True)
    )


def pack(key: int, label: float | Sequence[float], image: bytes = b"") -> bytes:
    """Build the payload of an image with a scalar label or an array of labels."""
    if isinstance(label, Sequence):
        return HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + image
    return HEADER.pack(0, label, key, 0) + image


def write_dataset(
    folder: Path, samples: Iterable[tuple[int, bytes]], image_size: int | tuple[int, int] = 112
) -> None:
    """Write `train.rec`, `train.idx` and `property` from (label, image), grouped by label.

    Keys from 1 are the images. Key 0 and one record per identity follow, holding key ranges.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (
        atomic.replacing(folder / "train.rec") as rec_path,
        atomic.replacing(folder / "train.idx") as idx_path,
        rec_path.open("wb") as rec,
        idx_path.open("w", encoding="ascii", newline="\n") as idx,
    ):

        def write(key: int, label: float | Sequence[float], image: bytes = b"") -> None:
            idx.write(f"{key}\t{rec.tell()}\n")
            rec.write(encode_record(pack(key, label, image)))

        firsts, end, previous, classes = array("q"), 1, -1, 0
        for label, image in samples:
            if label != previous:
                _check_exact(label)
                firsts.append(end)
                previous, classes = label, max(classes, label + 1)
            write(end, float(label), bytes(image))
            end += 1
        write(0, (end, end + len(firsts)))
        for number, keys in enumerate(pairwise([*firsts, end])):
            write(end + number, keys)
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    atomic.write_text(folder / "property", f"{classes},{height},{width}\n")


def _check_exact(label: int) -> None:
    if label > EXACT_LABELS:
        raise UserError(
            f"RecordIO stores labels as float32, which is exact only up to {EXACT_LABELS:,}, and "
            f"this dataset has the label {label:,}. Use --renumber, or keep it as OFRecord."
        )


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
    starts, heads, lengths, labels = map(np.asarray, columns)
    return Records(starts, heads, lengths, labels, metadata=np.asarray(metadata))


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
    """Find everything in the block that looks like a one-piece record, and where each ends."""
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
