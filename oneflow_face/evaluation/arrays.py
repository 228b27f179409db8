"""Collectives for NumPy arrays, over the control plane."""

import io

import numpy as np

from oneflow_face.distributed.group import Group


def gather_rows(group: Group, array: np.ndarray) -> np.ndarray:
    """Rank 0 gets every rank's rows in rank order; the others get none.

    A rank without rows need not know their width.
    """
    pieces = [piece for piece in map(_unpacked, group.gather(_packed(array))) if len(piece)]
    return np.concatenate(pieces) if pieces else array[:0]


def broadcast_array(group: Group, array: np.ndarray) -> np.ndarray:
    return _unpacked(group.broadcast(_packed(array)))


def _packed(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpacked(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)
