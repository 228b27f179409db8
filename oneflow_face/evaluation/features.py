"""Features of images, as every protocol takes them: the embedding plus that of the mirror image."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oneflow_face.data.datasets.images import Images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.distributed.group import Group
from oneflow_face.evaluation.interface import AGAINST, EvalModel, ScoringFailedError
from oneflow_face.inference.embed import Load, embed_batches, unit

log = logging.getLogger(__name__)

COLLAPSED_BELOW = 0.05
"""At this spread the mean squared distance of a pair is half a step of the threshold grid."""
_NAMED = 10
"""Images that are named when they are left out. Even a small set may lose this many."""


@dataclass(frozen=True)
class Health:
    """What the embeddings look like, whatever the labels say."""

    xnorm: float
    """The mean length of a raw embedding."""
    spread: float
    """The RMS distance of the unit features from their mean: 0 if all are equal, 1 at most."""
    not_finite: int
    """Embeddings with a NaN or an infinity. They count as zero."""

    def summary(self) -> dict[str, float]:
        return {"xnorm": self.xnorm, "spread": self.spread}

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

    def __init__(self, model: EvalModel) -> None:
        self._model = model
        self._count = self._not_finite = 0
        self._lengths = self._squares = 0.0
        self._directions = np.zeros(1)
        self._left_out: dict[int, str] = {}
        self._resized = 0

    def features(
        self, rows: Sequence[int], load: Load, uses: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """float32 (n, width) for `rows` in order. `uses` is how often each counts for health.

        All ranks call this together, and take every batch.
        """
        return (features for _, features in self._batches(rows, load, uses, None))

    def readable(
        self, images: Images, rows: Sequence[int], uses: np.ndarray | None = None
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """As `features`, with their rows, and without images that are unreadable or faceless."""

        def leave_out(row: int, error: Exception) -> None:
            self._left_out[row] = f"{images.describe(row)}: {error}"

        return self._batches(rows, images.load, uses, leave_out, images.load_threads)

    def left_out(self, name: str, *, scaling: bool = True) -> dict[int, str]:
        """What `readable` left out on all ranks, which call this together. Rank 0 warns."""
        group = self._model.context.group
        shared = group.all_gather_object([self._resized, list(self._left_out.items())])
        left_out = dict(sorted((row, why) for _, items in shared for row, why in items))
        # The model that is compared meets the same images again.
        warns = group.rank == 0 and self._model.option != AGAINST
        if warns and scaling:
            warn_of_scaling(sum(resized for resized, _ in shared), self._model.image_size)
        if warns and left_out:
            log.warning(
                f"{name}: {len(left_out):,} images are left out, which --json lists:\n  "
                + "\n  ".join(list(left_out.values())[:_NAMED])
            )
        return left_out

    def _batches(
        self,
        rows: Sequence[int],
        load: Load,
        uses: np.ndarray | None,
        leave_out: Callable[[int, Exception], None] | None,
        threads: int = 1,
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        model = self._model
        times = {} if uses is None else dict(zip(rows, uses.tolist(), strict=True))
        sizes = model.image_size, model.batch_size
        batches = embed_batches(
            model.embed, load, rows, *sizes, mirror=True, leave_out=leave_out, threads=threads
        )
        for batch in model.until_stopped(batches):
            counts = np.array([times.get(row, 1) for row in batch.rows])
            self._resized += batch.resized
            plain, mirrored = (self._measure(view, counts) for view in batch.views)
            features = plain + mirrored
            directions = unit(features)
            self._count += int(counts.sum())
            self._directions = self._directions + counts @ directions
            self._squares += float(counts @ np.square(directions).sum(axis=1))
            yield batch.rows, features

    def health(self, name: str) -> Health:
        """Over the images of all ranks, which call this together. Rank 0 warns of a bad one."""
        group = self._model.context.group
        sums = [self._count, self._not_finite, self._lengths, self._squares]
        shared = group.all_gather_object([sums, self._directions.tolist()])
        count, not_finite, lengths, squares = np.sum([sums for sums, _ in shared], axis=0)
        count = max(count, 1)
        mean = sum(np.array(directions) for _, directions in shared) / count
        variance = max(squares / count - np.square(mean).sum(), 0)
        health = Health(float(lengths / (2 * count)), float(np.sqrt(variance)), int(not_finite))
        if group.rank == 0:
            health.warn(f"{name}, with {self._model.option}" if self._model.option else name)
        return health

    def _measure(self, embeddings: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add the lengths to the sums, and zero the embeddings that are not finite."""
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(embeddings, axis=1)
        finite = np.isfinite(lengths)
        self._not_finite += int(counts[~finite].sum())
        self._lengths += float(counts[finite] @ lengths[finite].astype(np.float64))
        return np.where(finite[:, None], embeddings, 0).astype(np.float32)


def check_left_out(
    name: str, reasons: Mapping[int, str], total: int, reading: SourceOptions
) -> None:
    """Refuse figures that miss many images, as those may be the hardest. All ranks call this."""
    if not reasons:
        return
    problem = (
        f"{name}: {len(reasons):,} of {total:,} images cannot be used, so the figures would not "
        f"be those of this set. The first is {reasons[min(reasons)]}."
    )
    try:
        check_missing(len(reasons), total, reading, problem, spare=_NAMED)
    except UndecidedError as error:
        raise ScoringFailedError(str(error)) from None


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
