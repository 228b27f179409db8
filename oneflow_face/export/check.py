"""The check that an exported file gives its source's embeddings."""

from pathlib import Path

import numpy as np

from oneflow_face.errors import JobError
from oneflow_face.inference.embed import Embed

TOLERANCE = 1e-3
"""The largest distance between two embeddings of one image, as a share of their length."""


def probe_images(size: int) -> np.ndarray:
    """Draw pure red, which would show swapped colours, and five random patchworks."""
    side = -(-size // 4)
    coarse = np.random.default_rng(0).integers(0, 256, (6, side, side, 3), np.uint8)
    coarse[0] = (255, 0, 0)
    return coarse.repeat(4, axis=1).repeat(4, axis=2)[:, :size, :size]


def check_difference(
    embed: Embed, images: np.ndarray, expected: np.ndarray, model: Path, limit: float = TOLERANCE
) -> float:
    """Measure the worst relative distance, over a batch of one and a batch of the rest."""
    found = np.concatenate([embed(images[:1]), embed(images[1:])])
    expected = expected.astype(np.float64)
    lengths = np.maximum(np.linalg.norm(expected, axis=1), np.finfo(np.float32).tiny)
    difference = float(np.max(np.linalg.norm(found - expected, axis=1) / lengths))
    if not difference <= limit:
        raise JobError(
            f"the exported embeddings differ from those of {model} by {difference:.2g} of "
            f"their length, and the limit is {limit:g}, so nothing was written. "
            "Check with `oneflow-face eval` that the model has not diverged."
        )
    return difference
