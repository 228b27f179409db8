"""MXNet RecordIO, one record at a time, and InsightFace's layout of a dataset in it."""

import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from oneflow_face.data.formats.labels import MAX_RECORD_BYTES
from oneflow_face.errors import UserError
from oneflow_face.system import atomic

MAGIC = 0xCED7230A
LENGTH_BITS = 29
CHUNK = struct.Struct("<II")  # magic, kind << 29 | length
HEADER = struct.Struct("<IfQQ")  # length of the label array, scalar label, id, id2
EXACT_LABELS = 2**24  # float32 skips whole numbers beyond this

_MAGIC_BYTES = struct.pack("<I", MAGIC)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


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
        piece = os.pread(file.fileno(), length, at + CHUNK.size)
        if len(piece) < length:
            raise _damage(file, at, f"a record of {length} bytes is cut short after {len(piece)}")
        payload += piece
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
    """A record as it lies in the file. The payload is cut at each aligned magic number."""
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
    """The payload for an image with a scalar label or an array of them."""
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
