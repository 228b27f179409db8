"""What every kind of evaluation set is given, and what it gives back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from oneflow_face.inference.embed import Embed
from oneflow_face.ranks.context import RankContext

Centres = Callable[[], Iterable[tuple[int, np.ndarray]]]
"""Yields (first class id, float32 block of centres) over this rank's share of the classes."""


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

    def share(self, count: int) -> range:
        """This rank's run of `count` items."""
        rank, size = self.context.rank, self.context.size
        return range(count * rank // size, count * (rank + 1) // size)


class Score(Protocol):
    """The result on one set. `str` gives it as one line."""

    @property
    def headline(self) -> float:
        """The one figure that ranks checkpoints; higher is better."""

    def summary(self) -> dict[str, float]:
        """The figures, by name."""

    def details(self) -> dict[str, Any]:
        """The summary and whatever else `eval` prints, as JSON values."""


class EvaluationSet(Protocol):
    """A set that has been opened and checked."""

    @property
    def name(self) -> str: ...

    @property
    def image_count(self) -> int: ...

    def score(self, model: EvalModel) -> Score | None:
        """All ranks call this together. Rank 0 gets the score."""
