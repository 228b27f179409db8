"""What every kind of evaluation set is given, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.evaluation.stats.intervals import Estimate
from oneflow_face.inference.embed import Embed
from oneflow_face.inference.tile_device import HOST, TileDevice

if TYPE_CHECKING:
    from oneflow_face.evaluation.stats.groups import GroupTable
    from oneflow_face.evaluation.stats.trials import Trials

Centres = Callable[[], Iterable[tuple[int, np.ndarray]]]
"""Yields (first class id, float32 block of centres) over this rank's share of the classes."""

AGAINST = "--against"

Item = TypeVar("Item")


class ScoringStoppedError(JobError):
    """A rank was asked to stop. All ranks raise this at the same exchange, so they stay in step."""


class ScoringFailedError(UserError):
    """A rank could no longer read a set. All ranks raise this together too."""


@dataclass(frozen=True)
class SetOptions:
    """What `eval` asks of its sets, beyond the settings that training has too."""

    fars: Sequence[float] | None = None
    detect: Callable[[Images], Images] | None = None
    """Puts the detector in front of a set's images."""
    image_size: int | None = None
    """The model's. Without a detector, photos that are far larger are refused."""
    threshold: float | None = None
    groups: "GroupTable | None" = None
    reading: SourceOptions = DEFAULT_OPTIONS
    gallery: Path | None = None

    def prepare(self, images: Images) -> Images:
        """The images as the model is to see them."""
        if self.detect:
            return self.detect(images)
        if self.image_size:
            check_cropped(images, self.image_size, self.reading)
        return images


@dataclass(frozen=True)
class EvalModel:
    """The model that is scored, on one rank."""

    embed: Embed
    context: RankContext
    image_size: int
    batch_size: int
    centres: Centres | None = None
    normalised: bool = True
    """Classes are ranked by cosine; if not, by dot product, as plain softmax trains them."""
    gallery: "EvalModel | None" = None
    """Another model, for the gallery or the first image of each pair."""
    option: str = ""
    """The option that named it, if it is not the main model."""
    device: TileDevice = HOST
    """Where all pairs are scored, and galleries and classes searched."""

    @property
    def enrolling(self) -> "EvalModel":
        return self.gallery or self

    def own_range(self, count: int) -> range:
        """This rank's run of `count` items."""
        rank, size = self.context.rank, self.context.size
        return range(count * rank // size, count * (rank + 1) // size)

    def until_stopped(self, work: Iterable[Item]) -> Iterator[Item]:
        """All ranks go through their own `work` together, and vote on stopping before each item."""
        items = iter(work)
        while True:
            try:
                upcoming, failure = list(islice(items, 1)), None
            except UserError as error:
                upcoming, failure = [], str(error)
            own = failure, self.context.stop.is_set(), bool(upcoming)
            failures, stops, busy = zip(*self.context.group.all_gather_object(own), strict=True)
            if failure := next(filter(None, failures), None):
                raise ScoringFailedError(failure)
            if any(stops):
                raise ScoringStoppedError("stopped before every set was scored.")
            if not any(busy):
                return
            yield from upcoming
            self.context.beat()


class Score(Protocol):
    """The result on one set. `str` gives it as one line."""

    @property
    def headline(self) -> float:
        """The one figure that ranks checkpoints; higher is better."""

    def summary(self) -> dict[str, float]:
        """The figures, by name."""

    def details(self) -> dict[str, Any]:
        """The summary and whatever else `eval` prints, as JSON values."""

    def estimates(self) -> dict[str, Estimate]:
        """The figures that have an interval. The first is the one that compares two models."""


@runtime_checkable
class PairScore(Score, Protocol):
    """A score that is made of pairs of `images`."""

    @property
    def trials(self) -> "Trials": ...

    @property
    def images(self) -> Images: ...


@dataclass(frozen=True)
class Result:
    """What `eval` found on one set."""

    name: str
    score: Score
    details: dict[str, Any]
    """The set's JSON."""
    against: Score | None = None


class EvaluationSet(Protocol):
    """A set that has been opened and checked."""

    @property
    def name(self) -> str: ...

    @property
    def image_count(self) -> int: ...

    def score(self, model: EvalModel) -> Score | None:
        """All ranks call this together. Rank 0 gets the score."""
