"""Writing training records (`encoded` and `label`) many at a time, without protobuf."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

# Each row is one record's bytes, and a mask of those in use: varints differ in width.
_Columns = tuple[np.ndarray, np.ndarray]


def frame_samples(images: Sequence[bytes], labels: np.ndarray) -> tuple[list[bytes], np.ndarray]:
    """Return the pieces that, written in order, are the records; and where each image starts."""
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
    """The bytes that come before a feature's value, built from the inside out, and their count."""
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
