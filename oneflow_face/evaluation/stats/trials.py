"""The scores of a set's matching and non-matching pairs, and the figures that follow from them.

Figures come from a count of every score. Their intervals, and the hardest pairs, come from a sample
that also knows each pair's images and people. A pair is accepted above a threshold, not on it.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.intervals import ClusteredSample, Estimate
from oneflow_face.evaluation.stats.sampler import Sampler

Sides = tuple[np.ndarray, np.ndarray]
"""Something about the first and the second image of each pair."""

RATES = ("far", "frr")

_BELOW_ANY_COSINE = -2.0
_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Scores:
    """Pairs of one kind."""

    values: np.ndarray
    """The distinct cosines, rising."""
    counts: np.ndarray
    cosines: np.ndarray
    """Those of the sample, the hardest first. The fields below are about the same pairs."""
    weights: np.ndarray
    rows: Sides
    people: Sides

    @cached_property
    def _below(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.counts))

    @cached_property
    def sample(self) -> ClusteredSample:
        return ClusteredSample(*self.people, self.weights)

    @property
    def count(self) -> int:
        return int(self._below[-1])

    def above(self, thresholds: np.ndarray | float, *, or_on: bool = False) -> np.ndarray:
        places = np.searchsorted(self.values, thresholds, "left" if or_on else "right")
        return self.count - self._below[places]

    def share_above(self, threshold: float) -> float:
        return float(self.above(threshold) / self.count)

    def accepted(self, threshold: float) -> Estimate:
        return self.sample.mean(self.cosines > threshold, self.share_above(threshold))

    def threshold_at(self, rate: float) -> float:
        """The lowest cosine that at most this share of the pairs lie above."""
        allowed = min(math.floor(round(rate * self.count, 6)), self.count - 1)
        return float(self.values[np.searchsorted(self._below, self.count - allowed) - 1])

    def histogram(self, edges: np.ndarray) -> np.ndarray:
        return np.histogram(self.values, edges, weights=self.counts)[0]

    def hardest(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of both images and the cosines, for at most `sampler.KEPT` pairs."""
        return self.rows[0][:count], self.rows[1][:count], self.cosines[:count]


@dataclass(frozen=True, eq=False)
class Trials:
    matches: Scores
    non_matches: Scores
    names_people: bool = True
    listing: tuple[np.ndarray, np.ndarray, Sides, Sides | None] | None = None
    """What `listed` was given."""

    @classmethod
    def listed(
        cls, cosines: np.ndarray, same: np.ndarray, rows: Sides, people: Sides | None
    ) -> "Trials":
        """Without `people`, each pair counts as a person of its own."""

        def scores(pairs: np.ndarray, hard: int) -> Scores:
            own = np.maximum(cosines[pairs], _BELOW_ANY_COSINE)
            sampler = Sampler(len(own))
            for start in range(0, len(own), _SCORES_AT_ONCE):
                sampler.add(hard * own[start : start + _SCORES_AT_ONCE], start)
            hardness, places, weights = sampler.sample()
            kept = pairs[places]
            values, counts = np.unique(own, return_counts=True)
            whose = (kept, kept) if people is None else (people[0][kept], people[1][kept])
            images = rows[0][kept], rows[1][kept]
            return Scores(values.astype(float), counts, hard * hardness, weights, images, whose)

        kinds = scores(np.flatnonzero(same), -1), scores(np.flatnonzero(~same), 1)
        return cls(*kinds, people is not None, (cosines, same, rows, people))

    def only(self, pairs: np.ndarray) -> "Trials":
        """Some of the pairs that were listed."""
        assert self.listing is not None
        cosines, same, (first, second), people = self.listing
        whose = people and (people[0][pairs], people[1][pairs])
        return self.listed(cosines[pairs], same[pairs], (first[pairs], second[pairs]), whose)

    def far(self, threshold: float) -> Estimate:
        return self.non_matches.accepted(threshold)

    def frr(self, threshold: float) -> Estimate:
        return self.matches.accepted(threshold).complement()

    def point_at(self, far: float) -> rates.OperatingPoint:
        """The highest TAR with no more than this FAR."""
        threshold = self.non_matches.threshold_at(far)
        return rates.OperatingPoint(
            tar=self.matches.share_above(threshold),
            far=self.non_matches.share_above(threshold),
            threshold=threshold,
        )

    def tar_at(self, far: float) -> Estimate:
        """Other people would give other matches, and another threshold too."""
        threshold = self.non_matches.threshold_at(far)
        # With the pair on the threshold, so that there is always one.
        false = self.far(math.nextafter(threshold, -math.inf))
        true = self.matches.accepted(threshold)
        if false.margins is None:
            return replace(true, margins=None)
        # The threshold lies between those of the ends of the FAR's own range (Woodruff). A count of
        # rare events is about normal in its square root.
        reach = sum(false.margins) / (4 * math.sqrt(max(false.value, far)))
        lowest, highest = max(math.sqrt(far) - reach, 0) ** 2, (math.sqrt(far) + reach) ** 2
        low, high = self.point_at(lowest).tar, self.point_at(highest).tar
        moved = false * ((low - high) / (highest - lowest))
        if lowest * self.non_matches.count < 0.1:
            # The true threshold may lie above every non-match, so one more pair could change all.
            low, moved = 0, replace(moved, step=high)
        return true + replace(moved, value=0, margins=(true.value - low, high - true.value))

    def tars_at(self, points: rates.Points) -> dict[str, Estimate]:
        """Around the points' own TARs, as protocols differ in how they choose a threshold."""
        return {
            f"tar_at_far_{far:g}": replace(self.tar_at(far), value=point.tar)
            for far, point in points.items()
            if isinstance(point, rates.OperatingPoint)
        }

    def errors_at(
        self, threshold: float, names: tuple[str, str] = RATES
    ) -> tuple[dict[str, int], dict[str, Estimate | None]]:
        """The counts, and both rates, which are None where they rest on too few people."""
        same, different = self.matches, self.non_matches
        counts = {
            "false_accepts": int(different.above(threshold)),
            "non_matches": different.count,
            "false_rejects": same.count - int(same.above(threshold)),
            "matches": same.count,
        }
        rates = {
            names[0]: self.far(threshold) if different.count else None,
            names[1]: self.frr(threshold) if same.count else None,
        }
        return counts, {key: rate if rate and rate.margins else None for key, rate in rates.items()}

    def equal_error_rate(self) -> float:
        """Where the ROC curve, joined by straight lines, has FAR = 1 - TAR."""
        far, tar = self.roc()
        return float(np.interp(1, far + tar, far))

    def eer(self) -> Estimate:
        rate = self.equal_error_rate()
        threshold = self.non_matches.threshold_at(rate)
        # The curve is nearly straight in log FAR, so a long chord gives its slope, and steadily.
        low, high = rate / 4, min(4 * rate, (1 + rate) / 2)
        rise = self.point_at(high).tar - self.point_at(low).tar
        slope = rise / (rate * math.log(high / low)) if rate else 0
        errors = (self.far(threshold) * slope + self.frr(threshold)) * (1 / (1 + slope))
        return replace(errors, value=rate)

    def auc(self) -> Estimate:
        """Each pair's share is from its place among the other kind, as in DeLong's method."""

        def outscored(by: Scores, cosines: np.ndarray) -> np.ndarray:
            return (by.above(cosines) + by.above(cosines, or_on=True)) / (2 * by.count)

        value, same, different = rates.area_under(*self.roc()), self.matches, self.non_matches
        value = min(value, 1)
        first = same.sample.mean(1 - outscored(different, same.cosines), value)
        second = different.sample.mean(outscored(same, different.cosines), value)
        return replace(first + second, value=value)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """(FAR, TAR) just above and on each match's cosine, from (0, 0) to (1, 1)."""
        falling = self.matches.values[::-1]

        def rates(kind: Scores) -> np.ndarray:
            steps = np.column_stack([kind.above(falling), kind.above(falling, or_on=True)])
            return np.concatenate([[0], steps.ravel() / kind.count, [1]])

        return rates(self.non_matches), rates(self.matches)
