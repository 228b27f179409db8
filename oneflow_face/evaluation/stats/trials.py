"""The scores of a set's matching and non-matching pairs, and the figures that follow from them.

Figures come from a count of every score. Their intervals, and the hardest pairs, come from a sample
that also knows each pair's images and people. A pair is accepted above a threshold, not on it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import TOO_FEW, ClusteredSample, Estimate
from oneflow_face.evaluation.stats.sampler import Sampler

Sides = tuple[np.ndarray, np.ndarray]
"""Two arrays, with an item for the first and for the second image of each pair."""
Errors = tuple[Figure, Figure]
"""The rates of false accepts and of false rejects at one threshold."""

RATES = ("far", "frr")

_BELOW_ANY_COSINE = -2.0
_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Scores:
    """The cosines of the matching pairs, or of the non-matching ones."""

    values: np.ndarray
    """The distinct cosines, rising."""
    counts: np.ndarray
    cosines: np.ndarray
    """The cosines of the sampled pairs, hardest first. The fields below describe the same pairs."""
    weights: np.ndarray
    rows: Sides
    people: Sides

    @cached_property
    def _below(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.counts))

    @cached_property
    def sample(self) -> ClusteredSample:
        return ClusteredSample(self.people[0], self.people[1], self.weights)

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
        """Return the lowest cosine that has at most this share of the pairs above it."""
        allowed = min(math.floor(round(rate * self.count, 6)), self.count - 1)
        return float(self.values[np.searchsorted(self._below, self.count - allowed) - 1])

    def histogram(self, edges: np.ndarray) -> np.ndarray:
        return np.histogram(self.values, edges, weights=self.counts)[0]

    def hardest(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows of both images and the cosines, for at most `sampler.KEPT` pairs."""
        return self.rows[0][:count], self.rows[1][:count], self.cosines[:count]


class Listing(NamedTuple):
    """The arguments of `Trials.listed`, with an item for every pair."""

    cosines: np.ndarray
    same: np.ndarray
    rows: Sides
    people: Sides | None


@dataclass(frozen=True, eq=False)
class Trials:
    matches: Scores
    non_matches: Scores
    names_people: bool = True
    listing: Listing | None = None
    """Every pair, for `only` to choose from. A set that is scored on all pairs has no listing."""

    @classmethod
    def listed(
        cls, cosines: np.ndarray, same: np.ndarray, rows: Sides, people: Sides | None
    ) -> "Trials":
        """Count the listed pairs. Without `people`, each pair is a person of its own."""

        def scores(pairs: np.ndarray, hard: int) -> Scores:
            own = np.maximum(cosines[pairs], _BELOW_ANY_COSINE)
            sampler = Sampler(len(own))
            for start in range(0, len(own), _SCORES_AT_ONCE):
                sampler.add(hard * own[start : start + _SCORES_AT_ONCE], start)
            hardness, places, weights = sampler.sample()
            kept = pairs[places]
            values, counts = np.unique(own, return_counts=True)
            whose = (kept, kept) if people is None else (people[0][kept], people[1][kept])
            return Scores(
                values=values.astype(float),
                counts=counts,
                cosines=hard * hardness,
                weights=weights,
                rows=(rows[0][kept], rows[1][kept]),
                people=whose,
            )

        return cls(
            matches=scores(np.flatnonzero(same), hard=-1),
            non_matches=scores(np.flatnonzero(~same), hard=1),
            names_people=people is not None,
            listing=Listing(cosines, same, rows, people),
        )

    def only(self, pairs: np.ndarray) -> "Trials":
        """Return the trials of the listed pairs that the mask `pairs` marks."""
        assert self.listing is not None
        cosines, same, (first, second), people = self.listing
        whose = people and (people[0][pairs], people[1][pairs])
        return self.listed(cosines[pairs], same[pairs], (first[pairs], second[pairs]), whose)

    def far(self, threshold: float) -> Estimate:
        return self.non_matches.accepted(threshold)

    def frr(self, threshold: float) -> Estimate:
        return self.matches.accepted(threshold).complement()

    def point_at(self, far: float) -> rates.OperatingPoint:
        """Return the point with the highest TAR and no more than this FAR."""
        threshold = self.non_matches.threshold_at(far)
        return rates.OperatingPoint(
            tar=self.matches.share_above(threshold),
            far=self.non_matches.share_above(threshold),
            threshold=threshold,
        )

    def tar_at(self, far: float) -> Estimate:
        """Estimate the TAR at a FAR. The interval covers the threshold's own uncertainty too."""
        threshold = self.non_matches.threshold_at(far)
        # The pair on the threshold counts here, so that there is always a false accept.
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
        margins = true.value - low, high - true.value
        return true + replace(moved, value=0, margins=margins, person_step=0)

    def tar_figures(self, points: rates.Points) -> list[Figure]:
        """Put intervals around the points' own TARs, as protocols choose thresholds differently."""
        return [
            Figure(f"tar_at_far_{far:g}", note=point)
            if isinstance(point, str)
            else Figure(
                f"tar_at_far_{far:g}", replace(self.tar_at(far), value=point.tar), point.threshold
            )
            for far, point in points.items()
        ]

    def errors_at(self, threshold: float, names: tuple[str, str] = RATES) -> Errors:
        """Count both kinds of error. A rate that rests on too few people gets no estimate."""
        same, different = self.matches, self.non_matches

        def figure(key: str, rate: Callable[[float], Estimate], errors: int, pairs: int) -> Figure:
            if pairs and (estimate := rate(threshold)).margins:
                return Figure(key, estimate, threshold, counts=(errors, pairs))
            return Figure(key, threshold=threshold, note=TOO_FEW, counts=(errors, pairs))

        return (
            figure(names[0], self.far, int(different.above(threshold)), different.count),
            figure(names[1], self.frr, same.count - int(same.above(threshold)), same.count),
        )

    def equal_error_rate(self) -> float:
        """Return the FAR at which the ROC curve, joined by straight lines, has FAR = 1 - TAR."""
        far, tar = self.roc()
        return float(np.interp(1, far + tar, far))

    def eer(self) -> Estimate:
        rate = self.equal_error_rate()
        threshold = self.non_matches.threshold_at(rate)
        # The curve is nearly straight in log FAR, so a long chord gives a steady slope.
        low, high = rate / 4, min(4 * rate, (1 + rate) / 2)
        rise = self.point_at(high).tar - self.point_at(low).tar
        slope = rise / (rate * math.log(high / low)) if rate else 0
        errors = (self.far(threshold) * slope + self.frr(threshold)) * (1 / (1 + slope))
        return replace(errors, value=rate)

    def auc(self) -> Estimate:
        """Estimate the AUC from each pair's rank among the other kind, as DeLong's method does."""

        def outscored(by: Scores, cosines: np.ndarray) -> np.ndarray:
            return (by.above(cosines) + by.above(cosines, or_on=True)) / (2 * by.count)

        value, same, different = rates.area_under(*self.roc()), self.matches, self.non_matches
        value = min(value, 1)
        first = same.sample.mean(1 - outscored(different, same.cosines), value)
        second = different.sample.mean(outscored(same, different.cosines), value)
        return replace(first + second, value=value)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (FAR, TAR) just above and on each match's cosine, from (0, 0) to (1, 1)."""
        falling = self.matches.values[::-1]

        def accepted(kind: Scores) -> np.ndarray:
            steps = np.column_stack([kind.above(falling), kind.above(falling, or_on=True)])
            return np.concatenate([[0], steps.ravel() / kind.count, [1]])

        return accepted(self.non_matches), accepted(self.matches)


def errors_json(errors: Errors) -> dict[str, float | None]:
    names = ("false_accepts", "non_matches", "false_rejects", "matches")
    counts = (count for rate in errors for count in rate.counts or ())
    return {rate.key: rate.value for rate in errors} | dict(zip(names, counts, strict=True))
