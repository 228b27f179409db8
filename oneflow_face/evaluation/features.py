"""The features that every protocol scores: an image's embedding plus its mirror image's."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.evaluation.interface import EvalModel, ScoringFailedError
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.inference.embed import Embed, Load, embed_batches, finite, unit

log = logging.getLogger(__name__)

_NAMED = 10
"""A warning names this many images that are left out. Even a small set may lose this many."""
_REMEMBERED_BYTES = 1 << 29


class Extractor:
    """Embeds one rank's images batch by batch, and keeps the sums that `Health` needs."""

    def __init__(self, model: EvalModel) -> None:
        self._model = model
        self._count = self._not_finite = 0
        self._lengths = self._squares = 0.0
        self._directions = np.zeros(1)
        self._left_out: dict[int, str] = {}
        self._resized = 0

    def features(self, rows: Sequence[int], load: Load) -> Iterator[np.ndarray]:
        """Yield float32 features (n, width) of `rows` in order. An unreadable image is an error.

        All ranks call this together, and must take every batch.
        """
        return (features for _, features in self._batches(rows, load, uses=None, leave_out=None))

    def readable(
        self, images: Images, rows: Sequence[int], uses: np.ndarray | None = None
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield rows and their features, and leave out images that are unreadable or faceless.

        `uses` says how often each row counts in the health figures.
        """

        def leave_out(row: int, error: Exception) -> None:
            self._left_out[row] = f"{images.describe(row)}: {error}"

        return self._batches(rows, images.load, uses, leave_out, images.load_threads)

    def left_out(self, name: str, *, scaling: bool = True) -> dict[int, str]:
        """Return the rows that `readable` left out, with reasons. All ranks call this together."""
        group = self._model.context.group
        shared = group.all_gather_object([self._resized, list(self._left_out.items())])
        left_out = dict(sorted((row, why) for _, items in shared for row, why in items))
        warns = group.rank == 0 and not self._model.repeats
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
        batches = embed_batches(
            model.embed,
            load,
            rows,
            image_size=model.image_size,
            batch_size=model.batch_size,
            mirror=model.mirror,
            leave_out=leave_out,
            threads=threads,
        )
        for batch in model.until_stopped(batches):
            counts = np.array([times.get(row, 1) for row in batch.rows])
            self._resized += batch.resized
            features = np.add.reduce([self._measure(view, counts) for view in batch.views])
            directions = unit(features)
            self._count += int(counts.sum())
            self._directions = self._directions + counts @ directions
            self._squares += float(counts @ np.square(directions).sum(axis=1))
            yield batch.rows, features

    def health(self, name: str) -> Health:
        """Measure the embeddings of all ranks, which call this together. Rank 0 warns if needed."""
        group = self._model.context.group
        sums = [self._count, self._not_finite, self._lengths, self._squares]
        count, not_finite, lengths, squares = group.all_reduce_object(sums, _summed)
        count = max(count, 1)
        mean = np.array(group.all_reduce_object(self._directions.tolist(), _summed)) / count
        variance = max(squares / count - np.square(mean).sum(), 0)
        health = Health(
            xnorm=float(lengths / (2 * count if self._model.mirror else count)),
            spread=float(np.sqrt(variance)),
            not_finite=int(not_finite),
        )
        if group.rank == 0 and self._model.mirror:
            health.warn(f"{name}, with {self._model.option}" if self._model.option else name)
        return health

    def _measure(self, embeddings: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add the lengths to the sums, and zero the embeddings that are not finite."""
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(embeddings, axis=1)
        usable = np.isfinite(lengths)
        self._not_finite += int(counts[~usable].sum())
        self._lengths += float(counts[usable] @ lengths[usable].astype(np.float64))
        return np.where(usable[:, None], embeddings, 0).astype(np.float32)


def check_left_out(
    name: str, reasons: Mapping[int, str], total: int, reading: SourceOptions
) -> None:
    """Refuse a set that loses many images, since the hardest may be lost. All ranks call this."""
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


def checked(embed: Embed, advance: Callable[[int], object]) -> Embed:
    """Report each batch's size to `advance`, and refuse embeddings whose length is not finite."""

    def checking(images: np.ndarray) -> np.ndarray:
        advance(len(images))
        embeddings = embed(images)
        with np.errstate(over="ignore"):
            finite(np.linalg.norm(embeddings, axis=1))
        return embeddings

    return checking


def remembering(embed: Embed) -> Embed:
    """Keep each batch's embeddings, up to a budget, so that a second pass needs no network."""
    known: dict[bytes, np.ndarray] = {}

    def remembered(images: np.ndarray) -> np.ndarray:
        key = sha256(images.data).digest()
        embeddings = known[key] if key in known else embed(images)
        if len(known) * embeddings.nbytes < _REMEMBERED_BYTES:
            known[key] = embeddings
        return embeddings

    return remembered


def _summed(rows: list[Any]) -> Any:
    """Add the ranks' vectors. A rank that had no image gives a plain 0."""
    return np.asarray(sum(map(np.array, rows))).tolist()
