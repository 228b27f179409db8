"""Features of images, as every protocol takes them: the embedding plus that of the mirror image."""

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.ranks.group import Group

log = logging.getLogger(__name__)

COLLAPSED_BELOW = 0.05
"""At this spread the mean squared distance of a pair is half a step of the threshold grid."""

Load = Callable[[int, np.ndarray], object]
"""Fills a uint8 square with the image of that index."""


@dataclass(frozen=True)
class Health:
    """What the embeddings look like, whatever the labels say."""

    xnorm: float
    """The mean length of a raw embedding."""
    spread: float
    """The RMS distance of the unit features from their mean: 0 if all are equal, 1 at most."""
    not_finite: int
    """Embeddings with a NaN or an infinity. They count as zero."""

    def warn(self, name: str) -> None:
        if self.not_finite:
            log.warning(
                f"{name}: {self.not_finite:,} embeddings are not finite, and count as zero. "
                "The weights or the BatchNorm statistics have diverged."
            )
        elif self.spread < COLLAPSED_BELOW:
            log.warning(
                f"{name}: the embeddings have collapsed: their spread is {self.spread:.4f}, and a "
                "healthy one is near 1. An untrained model may do this. Otherwise, lower `lr`, "
                "or set `warmup_epoch` or `margin_warmup_epoch`."
            )


class Extractor:
    """Embeds one rank's images batch by batch, and keeps the sums that `Health` needs."""

    def __init__(self, subject: EvalModel) -> None:
        self._subject = subject
        self._count = self._not_finite = 0
        self._lengths = self._squares = 0.0
        self._directions = np.zeros(1)

    def features(
        self, indices: Sequence[int], load: Load, uses: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """float32 (n, width) for `indices` in order. `uses` is how often each counts for health."""
        step = self._subject.batch_size
        # One thread loads the next batch while this one is embedded.
        with ThreadPoolExecutor(1) as loader:
            coming = loader.submit(self._load, indices[:step], load)
            for start in range(0, len(indices), step):
                images = coming.result()
                coming = loader.submit(self._load, indices[start + step : start + 2 * step], load)
                counts = np.ones(len(images)) if uses is None else uses[start : start + step]
                mirrored = images[:, :, ::-1].copy()
                features = self._embed(images, counts) + self._embed(mirrored, counts)
                directions = unit(features)
                self._count += int(counts.sum())
                self._directions = self._directions + counts @ directions
                self._squares += float(counts @ np.square(directions).sum(axis=1))
                self._subject.context.beat()
                yield features

    def health(self) -> Health:
        """Over the images of all ranks, which call this together."""
        sums = [self._count, self._not_finite, self._lengths, self._squares]
        shared = self._subject.context.group.share([sums, self._directions.tolist()])
        count, not_finite, lengths, squares = np.sum([sums for sums, _ in shared], axis=0)
        mean = sum(np.array(directions) for _, directions in shared) / count
        variance = max(squares / count - np.square(mean).sum(), 0)
        return Health(float(lengths / (2 * count)), float(np.sqrt(variance)), int(not_finite))

    def _load(self, indices: Sequence[int], load: Load) -> np.ndarray:
        size = self._subject.image_size
        images = np.empty((len(indices), size, size, 3), np.uint8)
        for index, out in zip(indices, images, strict=True):
            load(index, out)
        return images

    def _embed(self, images: np.ndarray, counts: np.ndarray) -> np.ndarray:
        embeddings = self._subject.embed(images)
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(embeddings, axis=1)
        finite = np.isfinite(lengths)
        self._not_finite += int(counts[~finite].sum())
        self._lengths += float(counts[finite] @ lengths[finite].astype(np.float64))
        return np.where(finite[:, None], embeddings, 0).astype(np.float32)


def unit(vectors: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Rows scaled to length 1. A row of zeros stays as it is."""
    vectors = vectors.astype(dtype)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)
    return vectors


def gather_arrays(group: Group, array: np.ndarray) -> list[np.ndarray]:
    """Rank 0 gets every rank's array in rank order; the others get an empty list."""
    return [_unpacked(data) for data in group.gather(_packed(array))]


def broadcast_array(group: Group, array: np.ndarray) -> np.ndarray:
    return _unpacked(group.broadcast(_packed(array)))


def _packed(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpacked(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)
