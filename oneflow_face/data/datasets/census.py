"""Counting the images of each label."""

import numpy as np

_ROWS_AT_ONCE = 1 << 22


def count_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels in use, ascending, and how many images each has."""
    if not _is_dense(labels):
        return np.unique(labels, return_counts=True)
    counts = np.zeros(int(labels.max()) + 1, np.int64)
    for start in range(0, len(labels), _ROWS_AT_ONCE):  # bincount copies its input as int64.
        counts += np.bincount(labels[start : start + _ROWS_AT_ONCE], minlength=len(counts))
    used = np.flatnonzero(counts)
    return used, counts[used]


def positions_in(used: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's position among the labels in use."""
    if not _is_dense(labels):
        return np.searchsorted(used, labels).astype(np.int32)
    table = np.zeros(used[-1] + 1, np.int32)
    table[used] = np.arange(len(used))
    return table[labels]


def _is_dense(labels: np.ndarray) -> bool:
    """Whether a table with a row for every label up to the largest is affordable."""
    return len(labels) > 0 and labels.max() < 4 * len(labels)
