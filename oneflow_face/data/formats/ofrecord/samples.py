"""Training records (`encoded` and `label`), scanned and written many at a time.

NumPy handles records of the usual shape a block at a time; the rest go through protobuf.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.formats.labels import MAX_LABEL, checked_label
from oneflow_face.data.formats.ofrecord.records import LENGTH, decode_message, read_length
from oneflow_face.errors import UserError

_BLOCK_BYTES = 8 << 20

# Each row is one record's bytes, and a mask of those in use: varints differ in width.
_Columns = tuple[np.ndarray, np.ndarray]


class Samples(NamedTuple):
    """Where images lie in their part, and their labels."""

    offsets: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray


def scan_part(path: Path) -> Iterator[Samples]:
    """Yield the samples of a part in order, a block of the file at a time."""
    with path.open("rb", buffering=0) as file:
        base = 0
        while base < (size := os.fstat(file.fileno()).st_size):
            first = LENGTH.size + read_length(file, base, size)
            block = os.pread(file.fileno(), max(first, min(_BLOCK_BYTES, size - base)), base)
            bounds = _record_bounds(block)
            table, usual = _parse_usual(np.frombuffer(block, np.uint8), bounds)
            for row in np.flatnonzero(~usual):
                start, stop = bounds[row] + LENGTH.size, bounds[row + 1]
                where = f"{path}, offset {base + bounds[row]}"
                offset, length, label = _parse_any(block[start:stop], where)
                table[:, row] = start + offset, length, label
            yield Samples(table[0] + base, table[1].astype(np.int32), table[2].astype(np.int32))
            base += int(bounds[-1])


def _record_bounds(block: bytes) -> np.ndarray:
    """Return the starts of the block's whole records, and the end of the last."""
    unpack, last = LENGTH.unpack_from, len(block) - 8
    bounds, at = [0], 0
    while at <= last and 0 < (length := unpack(block, at)[0]) <= last - at:
        at += length + 8
        bounds.append(at)
    return np.array(bounds, np.int64)


def _parse_usual(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read records with just an image and a packed integer label, in either order.

    Returns (image offset, image length, label) as a (3, n) table, and which columns are valid.
    """
    table = np.zeros((3, len(bounds) - 1), np.int64)
    usual = np.zeros(len(bounds) - 1, bool)
    for image_first in (True, False):
        rows = np.flatnonzero(~usual)
        if not len(rows):
            break
        cursor = _Cursor(data, bounds[rows] + LENGTH.size)
        if image_first:
            image, label = cursor.image(), cursor.label()
        else:
            label, image = cursor.label(), cursor.image()
        table[:, rows] = *image, label
        usual[rows] = cursor.valid & (cursor.at == bounds[rows + 1])
    return table, usual


class _Cursor:
    """A reading position in each of many records. An unexpected byte marks a record invalid."""

    def __init__(self, data: np.ndarray, starts: np.ndarray) -> None:
        self.data, self.at, self.valid = data, starts, np.ones(len(starts), bool)

    def image(self) -> tuple[np.ndarray, np.ndarray]:
        end = self._enter(b"encoded", kinds=b"\x0a")
        start, self.at = self.at, end
        return start, end - start

    def label(self) -> np.ndarray:
        end = self._enter(b"label", kinds=b"\x22\x2a")
        label = self._varint()
        self.valid &= (self.at == end) & (label <= MAX_LABEL)
        return label

    def _enter(self, key: bytes, kinds: bytes) -> np.ndarray:
        """Move through the nested messages to a feature's only value, and return where it ends."""
        end = self._field(b"\x0a")
        for byte in (0x0A, len(key), *key):
            self._expect(bytes([byte]))
        for tags in (b"\x12", kinds, b"\x0a"):
            inner_end = self._field(tags)
            self.valid &= inner_end == end
        return end

    def _field(self, tags: bytes) -> np.ndarray:
        self._expect(tags)
        length = self._varint()
        return self.at + length

    def _expect(self, choices: bytes) -> None:
        found = self.data.take(self.at, mode="clip")
        self.valid &= np.logical_or.reduce([found == choice for choice in choices])
        self.at = self.at + 1

    def _varint(self) -> np.ndarray:
        value, more = np.zeros_like(self.at), self.valid.copy()
        for shift in range(0, 35, 7):
            byte = self.data.take(self.at, mode="clip").astype(np.int64) * more
            value |= (byte & 0x7F) << shift
            self.at = self.at + more
            more = byte > 0x7F
            if not more.any():
                break
        self.valid &= ~more
        return value


def _parse_any(message: bytes, where: str) -> tuple[int, int, int]:
    features = decode_message(message, where)
    for key in ("encoded", "label"):
        if key not in features:
            advice = (
                "This is a validation set: give it to `eval`, or name it in `val_targets`."
                if "issame" in features
                else "Training records need the features `encoded` and `label`."
            )
            raise UserError(f"{where}: no `{key}` among {list(features)[:10]}. {advice}")
    images, labels = features["encoded"], features["label"]
    if len(labels) == 1 and isinstance(labels[0], bytes):
        # OneFlow reads each byte as one signed element.
        labels = np.frombuffer(labels[0], np.int8).tolist()
    if len(images) != 1 or not isinstance(images[0], bytes) or len(labels) != 1:
        raise UserError(
            f"{where}: found {len(images)} values in `encoded` and {len(labels)} in `label`. "
            "Write one image file, as bytes, and one number in each record."
        )
    return message.find(images[0]), len(images[0]), checked_label(labels[0], where)


def frame_samples(images: Sequence[bytes], labels: np.ndarray) -> tuple[list[bytes], np.ndarray]:
    """Return the records as pieces to write in order, and the offset of each image."""
    count = len(images)
    lengths = np.fromiter(map(len, images), np.int64, count)
    label, label_width = _varints(labels.astype(np.int64))
    head, head_width = _feature(b"encoded", 0x0A, lengths)
    tail, tail_width = _feature(b"label", 0x22, label_width)
    tail_width += label_width
    message = head_width + lengths + tail_width
    prefix = message.astype("<u8").view(np.uint8).reshape(count, 8), np.ones((count, 8), bool)
    head_width += 8

    values, used = map(np.hstack, zip(prefix, *head, *tail, label, strict=True))
    framing = values[used].tobytes()
    # Between two images lie the tail of one record and the head of the next.
    cuts = np.cumsum(head_width + tail_width) - tail_width
    pieces = [b""] * (2 * count + 1)
    pieces[0::2] = [framing[a:b] for a, b in pairwise([0, *cuts.tolist(), len(framing)])]
    pieces[1::2] = images
    return pieces, cuts + np.cumsum(lengths) - lengths


def _feature(key: bytes, kind: int, lengths: np.ndarray) -> tuple[list[_Columns], np.ndarray]:
    """Build the bytes that come before a feature's value, and return them with their count."""
    columns: list[_Columns] = []
    width = np.zeros_like(lengths)
    for tag in (b"\x0a", bytes([kind]), bytes([0x0A, len(key), *key, 0x12]), b"\x0a"):
        size, size_width = _varints(lengths + width)
        literal = np.broadcast_to(np.frombuffer(tag, np.uint8), (len(lengths), len(tag)))
        columns[:0] = [(literal, np.broadcast_to(True, literal.shape)), size]
        width += len(tag) + size_width
    return columns, width


def _varints(values: np.ndarray) -> tuple[_Columns, np.ndarray]:
    widest = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    rest = values >> np.arange(0, 7 * widest, 7)[:, None]  # (widest, n)
    used = rest > 0
    used[0] = True
    digits = rest.astype(np.uint8) & 0x7F
    digits[:-1] |= used[1:].view(np.uint8) << 7
    return (digits.T, used.T), used.sum(axis=0)
