"""A set's pairs with their cosines, which thresholds, groups, charts and `--scores` work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.evaluation.charts import histogram_chart, roc_chart
from oneflow_face.evaluation.stats.groups import GroupErrors, Groups
from oneflow_face.evaluation.stats.trials import RATES, Trials
from oneflow_face.pages.charts import Chart

Card = tuple[Sequence[int], str]
"""The rows of images that are shown side by side, and their caption."""

Same = TypeVar("Same", bound="ScoredPairs")


@dataclass(frozen=True, eq=False)
class ScoredPairs:
    rate_names: ClassVar[tuple[str, str]] = RATES
    grouped_sides: ClassVar[int] = 2
    """How many of a pair's images must be in a group: both, or only the first (a probe)."""

    trials: Trials
    images: Images
    best_threshold: float | None = None
    """The histogram marks this cosine, unless the user gave one."""

    def by_group(self, groups: Groups, threshold: float) -> list[GroupErrors]:
        assert self.trials.listing is not None
        sides = self.trials.listing.rows[: self.grouped_sides]

        def within(members: np.ndarray) -> Trials:
            return self.trials.only(np.logical_and.reduce([members[rows] for rows in sides]))

        scored = np.flatnonzero(np.bincount(np.hstack(sides)))
        return groups.errors(within, threshold, scored, self.rate_names)

    def charts(self: Same, models: Mapping[str, Same], threshold: float | None) -> list[Chart]:
        """Draw a curve for each of `models`, and a histogram of this model's cosines."""
        curves = {name: each.trials.roc() for name, each in models.items()}
        return [
            roc_chart(curves, self.trials.non_matches.count),
            histogram_chart(self.trials, ("same", "different"), threshold),
        ]

    def hardest(self, count: int, *, same: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Return both images' rows and the cosines, hardest first, and how many pairs there are."""
        kind = self.trials.matches if same else self.trials.non_matches
        return *kind.hardest(count), kind.count

    def cards(self, count: int) -> dict[str, list[Card]]:
        """Return the hardest pairs of each kind, by heading."""
        return {
            "Same person, lowest cosines": self._cards(count, same=True),
            "Different people, highest cosines": self._cards(count, same=False),
        }

    def _cards(self, count: int, *, same: bool) -> list[Card]:
        kind = self.trials.matches if same else self.trials.non_matches
        pairs = zip(*kind.hardest(count), strict=True)
        return [((first, second), f"cosine {cosine:.3f}") for first, second, cosine in pairs]
