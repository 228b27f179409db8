"""Collectives for NumPy arrays, over the control plane."""

import io
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from oneflow_face.distributed.group import Group


def gather_rows(group: Group, array: np.ndarray) -> np.ndarray:
    """Rank 0 gets every rank's rows in rank order; the others get none.

    A rank without rows need not know their width.
    """
    pieces = [piece for piece in map(_unpacked, group.gather(_packed(array))) if len(piece)]
    return np.concatenate(pieces) if pieces else array[:0]


def all_gather_rows(group: Group, pieces: Iterable[ArrayLike]) -> np.ndarray:
    """Every rank gets the rows of every rank's pieces, in rank order. A rank may have no pieces."""
    own = np.concatenate(list(pieces) or [[]])
    return _unpacked(group.broadcast(_packed(gather_rows(group, own))))


def _packed(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpacked(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)
