"""What one rank needs for one step."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    step: int
    """From 1."""
    images: np.ndarray
    """This rank's images: uint8 RGB, (batch, size, size, 3)."""
    weights: np.ndarray
    """float32 (batch,): 1, or 0 for an image that could not be read."""
    labels: np.ndarray
    """int64 (global batch,): every rank's class ids, in rank order."""
    rows: np.ndarray | None
    """int64, ascending: the rows of this rank's shard that take part. None means all."""
    targets: np.ndarray
    """int64 (global batch,): where each label is among those rows, or -1 in another shard."""
    problems: tuple[str, ...] = ()
    """One message for each image that could not be read."""
    resized: int = 0
    """How many of the images were stored at another size."""
