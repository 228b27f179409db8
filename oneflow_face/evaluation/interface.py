"""What a protocol is given, and what it must supply.

A `Protocol` recognises a path and opens it as an `EvaluationSet`. The set scores an `EvalModel`,
which gives a `Score`. A new protocol defines these three in one file of `protocols/`, and is added
to `protocols/registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.pairs import Pairs
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.evaluation.checksum import by_person, checksum_of, image_digests
from oneflow_face.evaluation.scored_pairs import ScoredPairs
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.groups import GroupErrors, Groups, GroupTable
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.inference.embed import Embed
from oneflow_face.inference.tile_device import HOST, TileDevice
from oneflow_face.weights.checkpoint import Manifest

Centres = Callable[[], Iterable[tuple[int, np.ndarray]]]
"""Yields (first class id, float32 block of centres) over this rank's shard."""

PAIR_OPTIONS = frozenset({"--threshold", "--scores", "--groups", "--gallery-model"})
"""The options of `eval` that work on any score that has `scored_pairs`."""

Item = TypeVar("Item")


class ScoringStoppedError(JobError):
    """A rank was asked to stop. All ranks raise this at the same exchange, so they stay in step."""


class ScoringFailedError(UserError):
    """A rank could no longer read a set. All ranks raise this together too."""


@dataclass(frozen=True, kw_only=True)
class SetOptions:
    """How a set is opened and scored. Each protocol reads the fields that concern it."""

    image_size: int | None = None
    """The model's input size. Without a detector, photos that are far larger are refused."""
    num_classes: int | None = None
    folds: int = 10
    fars: Sequence[float] = ()
    fpirs: Sequence[float] = ()
    detect: Callable[[Images], Images] | None = None
    """Puts the detector in front of a set's images."""
    groups: GroupTable | None = None
    reading: SourceOptions = DEFAULT_OPTIONS
    gallery: Path | None = None
    same_labels: bool = False
    """The user says that the set's labels are those of the head's dataset."""
    validated_on: str | None = None
    """If a run used the set for validation, the fingerprint of that run's dataset."""

    def prepare(self, images: Images) -> Images:
        """Return the images as the model is to see them."""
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
    """Whether classes are ranked by cosine. Plain softmax ranks them by dot product."""
    gallery: "EvalModel | None" = None
    """Another model, which embeds the gallery or the first image of each pair."""
    option: str = ""
    """The option that named this model, unless it is the main one."""
    device: TileDevice = HOST
    """Where all pairs are scored, and galleries and classes searched."""
    threshold: float | None = None
    """The cosine at which the user wants this model's error rates."""
    mirror: bool = True
    """Whether a feature includes the mirror image's embedding."""
    dot_products: bool = False
    """Whether to score the features' dot products too, if the protocol compares single images."""
    repeats: bool = False
    """Whether an earlier pass has already warned of the set's images and counted its groups."""

    @property
    def enrolling(self) -> "EvalModel":
        return self.gallery or self

    def own_range(self, count: int) -> range:
        """Return the consecutive items, of `count` in all, that this rank works on."""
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
            failure, stop, busy = self.context.group.all_reduce_object(own, _first_of_each)
            if failure:
                raise ScoringFailedError(failure)
            if stop:
                raise ScoringStoppedError("stopped before every set was scored.")
            if not busy:
                return
            yield from upcoming
            self.context.beat()


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(ABC):
    """The result on one set."""

    shown_in_training: ClassVar[bool] = False
    """Whether a run's `report.html` shows the charts and pictures of `scored_pairs`."""

    health: Health
    left_out: Sequence[str] = ()
    """The images that are in no figure, each with the reason."""
    groups: Sequence[GroupErrors] = ()
    """Only a protocol that cannot list its pairs has to count its groups itself."""
    dot_products: "Score | None" = None
    """The same pairs without normalising, if `EvalModel.dot_products` asked for them."""

    @property
    @abstractmethod
    def headline(self) -> float:
        """The one figure that ranks checkpoints; higher is better."""

    @abstractmethod
    def summary(self) -> dict[str, float]:
        """Return the values that a run logs. They need no intervals, and so are quick.

        `eval --json` has them too, so include those of `health.summary()`.
        """

    def __str__(self) -> str:
        """Give the result as one line, for a run's log."""
        return ", ".join(f"{name} {value:.4g}" for name, value in self.summary().items())

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """Return the protocol's own fields of `eval --json`. No other code reads them."""

    @abstractmethod
    def figures(self) -> list[Figure]:
        """Return the figures with their intervals, in the order in which they are shown."""

    def gated_figure(self, key: str) -> Figure:
        """Return the figure of that key as the release gate compares it.

        The published protocols take a TAR at a point that may exceed the FAR, even by so much that
        a collapsed model has a TAR of 1. The gate takes it at no more than the FAR.
        """
        figure = next(each for each in self.figures() if each.key == key)
        far = key.removeprefix("tar_at_far_")
        if far != key and figure.estimate and self.scored_pairs:
            return Figure(key, self.scored_pairs.trials.tar_at(float(far)))
        return figure

    @abstractmethod
    def sizes(self) -> list[str]:
        """Describe the size of the set, in phrases such as "6,000 pairs"."""

    def facts(self) -> list[tuple[str, str]]:
        """Return further lines for the terminal, each as a title and a text."""
        return [("Left out", f"{len(self.left_out):,} images")] if self.left_out else []

    def name_threshold(self, threshold: float) -> str:
        return f"cosine {threshold:.3f}"

    @property
    def names_people(self) -> bool:
        """Whether the intervals resample people. If not, they resample pairs."""
        return not self.scored_pairs or self.scored_pairs.trials.names_people

    @property
    def deciding_figure(self) -> str | None:
        """The key of the figure that compares two models. None means the first figure."""
        return None

    @cached_property
    def scored_pairs(self) -> ScoredPairs | None:
        return None


@dataclass(frozen=True, kw_only=True)
class EvaluationSet(ABC):
    """A set that has been opened and checked."""

    name: str
    images: Images
    options: SetOptions

    @property
    def image_count(self) -> int:
        """How many images one pass embeds, at most."""
        return len(self.images)

    @cached_property
    def groups(self) -> Groups | None:
        return self.options.groups.of(self.images) if self.options.groups else None

    def checksum(self, context: RankContext) -> str:
        """Hash the images and who is in them. All ranks call this together."""
        return checksum_of(by_person(image_digests(self.images, context), self.images.labels))

    def for_head(self, checkpoint: Path, manifest: Manifest) -> "EvaluationSet":
        """Return the set with the class ids of this checkpoint's head, if it needs them."""
        return self

    @abstractmethod
    def score(self, model: EvalModel) -> Score | None:
        """All ranks call this together. Rank 0 gets the score, and the others None."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Protocol:
    """One kind of set, and how it is scored."""

    description: str
    """It completes the sentence "this set is ..." in messages."""
    open: Callable[[str, Path, SetOptions], EvaluationSet]
    """Takes the set's name and path, and refuses whatever would fail during scoring."""
    recognises: Callable[[Path, SourceOptions], bool] = lambda path, reading: False
    options: frozenset[str] = frozenset()
    """The options of `eval` that have an effect on such a set. See `Request.check`."""
    source_options: tuple[str, ...] = ("max_missing",)
    """The fields of `SourceOptions` that it uses, beside those that its source's reader takes."""
    labelled: bool = False
    """Whether the set is a source of labelled images, which `open_images` opens."""
    needs_head: bool = False
    uses_device: bool = False
    """Whether it multiplies tiles on `EvalModel.device`."""
    read_pairs: Callable[[Path, SourceOptions], Pairs] | None = None
    """Reads the pairs of a set that lists them."""
    own_gallery: "Protocol | None" = None
    """The protocol that applies instead when `--gallery` names the set itself."""


def _first_of_each(rows: list[Any]) -> list[Any]:
    """Return the first value in each column that is true, or else None."""
    return [next(filter(None, column), None) for column in zip(*rows, strict=True)]
