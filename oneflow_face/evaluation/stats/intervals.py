"""95% intervals from resampling people: the leave-one-person-out jackknife, in closed form.

A figure's error is a sum of shares, one for each couple of people that was compared; a person's
matches are the couple of that person with themself. Couples with a person in common are dependent,
so the variance is the sum over people of (their couples' shares)^2. That counts a couple of two
people twice, as a bootstrap counts it three times, so the sum of those squares is taken off again.

A rate gets Wilson's interval for as many independent trials as would have that variance. A sum
combines its terms' margins with their correlation (Zou and Donner's MOVER). In the difference of
two models, the shares on which they agree cancel, and what is left gets Student's interval.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict

import numpy as np

from oneflow_face.data.datasets.images import count_labels, positions_in

MIN_PEOPLE = 5
TOO_FEW = f"too few: it needs at least {MIN_PEOPLE} people, or pairs if the set names no people"
NO_INTERVAL = f"no interval, as there are {TOO_FEW}"

_Z = 1.959964
_NO_VARIANCE = 1e-24
_LOWER_IS_BETTER = ("eer", "far", "frr", "fnir", "fpir")

Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Estimate:
    value: float
    margins: tuple[float, float] | None
    """How far the interval reaches below and above the value. None if the people are too few."""
    couples: np.ndarray
    """The distinct couples of people, each as `lower id << 32 | higher id`."""
    shares: np.ndarray
    """Each couple's share of the error."""
    step: float = 0
    """How much one trial can change the value."""
    person_step: float = 0
    """How much the trials of one person can change it."""

    def interval(self) -> Interval | None:
        if self.margins is None:
            return None
        return max(self.value - self.margins[0], 0), min(self.value + self.margins[1], 1)

    def complement(self) -> "Estimate":
        return replace(self * -1, value=1 - self.value)

    def __mul__(self, factor: float) -> "Estimate":
        margins = self.margins
        if margins:
            below, above = margins if factor >= 0 else margins[::-1]
            margins = abs(factor) * below, abs(factor) * above
        return Estimate(
            value=factor * self.value,
            margins=margins,
            couples=self.couples,
            shares=factor * self.shares,
            step=abs(factor) * self.step,
            person_step=abs(factor) * self.person_step,
        )

    def __add__(self, other: "Estimate") -> "Estimate":
        couples, slots = np.unique(np.append(self.couples, other.couples), return_inverse=True)
        shares = np.bincount(slots, np.append(self.shares, other.shares))
        total = Estimate(
            value=self.value + other.value,
            margins=None,
            couples=couples,
            shares=shares,
            step=max(self.step, other.step),
            person_step=max(self.person_step, other.person_step),
        )
        if not (self.margins and other.margins):
            return total
        scale = 2 * math.sqrt(self.variance * other.variance)
        correlation = (total.variance - self.variance - other.variance) / scale if scale else 0
        below, above = (
            math.sqrt(max(a * a + b * b + 2 * np.clip(correlation, -1, 1) * a * b, 0))
            for a, b in zip(self.margins, other.margins, strict=True)
        )
        return replace(total, margins=(below, above))

    @cached_property
    def variance(self) -> float:
        # A noisy estimate could fall below the variance of independent couples, so that bounds it.
        return float(max(self._variances.sum(), self.shares @ self.shares))

    @property
    def people(self) -> int:
        return len(self._variances)

    @cached_property
    def freedom(self) -> float:
        """Satterthwaite's degrees of freedom."""
        noise = self.people * float(self._variances.var())
        return max(min(2 * self.variance**2 / noise if noise else self.people, self.people - 1), 1)

    @property
    def quantile(self) -> float:
        return _student(self.freedom)

    @cached_property
    def _variances(self) -> np.ndarray:
        """Each person's part of the variance."""
        people = _people_of(self.couples)
        twice = np.square(self.shares) * (people[0] != people[1])
        return _sum_by_person(people, self.shares) ** 2 - _sum_by_person(people, twice) / 2


class ClusteredSample:
    """Trials that are clustered by their two people. A weight is how many trials one stands for."""

    def __init__(self, first: np.ndarray, second: np.ndarray, weights: np.ndarray | None = None):
        low, high = np.minimum(first, second).astype(np.int64), np.maximum(first, second)
        self._couples, self._slots = np.unique(low << 32 | high, return_inverse=True)
        weights = np.ones(len(low)) if weights is None else weights
        self._trials = float(weights.sum())
        self._weights = weights / self._trials
        people = _people_of(self._couples)
        parts = _sum_by_person(people, np.bincount(self._slots, self._weights))
        self._enough = len(parts) >= MIN_PEOPLE
        # When the jackknife leaves a person out, it divides by the share of trials that remain.
        self._rest = np.maximum(1 - parts[people].mean(axis=0), 0.1)
        count = float(parts.sum() ** 2 / np.square(parts).sum())
        # This is the mean share of the trials that a person is in, weighted by that share.
        self._person_step = float(parts.sum()) / count
        couples = count if (low == high).any() else count * (count - 1) / 2
        self.independent = min(couples, self._trials)
        """How many trials there are if each couple of people counts only once."""

    def mean(self, outcomes: np.ndarray, value: float | None = None) -> Estimate:
        """Estimate the mean of outcomes between 0 and 1. `value` is the exact mean, if known."""
        sampled = float(np.clip(self._weights @ outcomes, 0, 1))
        value = sampled if value is None else value
        shares = np.bincount(self._slots, self._weights * (outcomes - sampled)) / self._rest
        estimate = Estimate(value, None, self._couples, shares, 1 / self._trials, self._person_step)
        if not self._enough:
            return estimate
        if estimate.variance < _NO_VARIANCE or not 0 < value < 1:
            # No error shows how errors cluster, so each person or couple counts as one trial.
            return replace(estimate, margins=_wilson(value, self.independent, _Z))
        trials = value * (1 - value) / estimate.variance
        return replace(estimate, margins=_wilson(value, trials, estimate.quantile))

    def predict(self, hits: np.ndarray, rate: float) -> Interval | None:
        """Return the range in which another sample of this size would measure the `rate` of hits.

        Both samples err, so half the trials count. The range is Clopper and Pearson's at the
        effective number of trials (Korn and Graubard), which suits rare hits better than Wilson's.
        """
        from scipy.special import betaincinv

        estimate, trials = self.mean(hits, rate), self.independent / 2
        if not estimate.margins:
            return None
        if estimate.variance >= _NO_VARIANCE and 0 < rate < 1:
            trials = rate * (1 - rate) / (2 * estimate.variance) * (_Z / estimate.quantile) ** 2
        yes, no = rate * trials, (1 - rate) * trials
        low = float(betaincinv(yes, no + 1, 0.025)) if yes else 0.0
        return low, float(betaincinv(yes + 1, no, 0.975)) if no else 1.0


def mean(hits: np.ndarray, people: np.ndarray) -> Estimate:
    """Estimate the share of hits among trials that each belong to one person."""
    return ClusteredSample(people, people).mean(hits, float(np.mean(hits)))


class Difference(TypedDict):
    """Our figure minus the other model's `value`."""

    value: float
    difference: float
    interval: Interval | None
    verdict: str


def compare(name: str, ours: Estimate, theirs: Estimate) -> Difference:
    """Estimate the paired difference of one figure, which both models got from the same people."""
    difference = ours + theirs * -1
    value, interval, verdict = difference.value, None, "cannot tell"
    if difference.margins:
        margin = difference_margin(difference, difference.step)
        interval = max(value - margin, -1), min(value + margin, 1)
        if abs(value) > margin:
            verdict = "better" if (value < 0) == lower_is_better(name) else "worse"
    return {"value": theirs.value, "difference": value, "interval": interval, "verdict": verdict}


def difference_margin(difference: Estimate, step: float, growth: float = 1) -> float:
    """Return half the width of a difference's interval, on a set with `growth` times the people.

    Two models that always agree on this set may still differ by a few of `step` on another.
    """
    spread = _student(difference.freedom * growth) * math.sqrt(difference.variance / growth)
    return math.hypot(spread, _Z**2 * step / growth)


def people_for_equal_models(margin: float) -> int:
    """Return how many people narrow the interval of two models that always agree to `margin`."""
    return math.ceil(_Z**2 / margin)


def lower_is_better(name: str) -> bool:
    return name.startswith(_LOWER_IS_BETTER)


def show(value: float, interval: Interval | None, sign: str = "") -> str:
    """Write the value and its interval, to the first or second digit of the margin."""
    if not interval:
        return f"{value:{sign}.2f}"
    low, high = interval
    digits = math.ceil(-math.log10(max(high - low, 1e-12) / 7))
    # The ends are rounded outwards, so that what is printed holds the interval.
    low, high = math.floor(low * 10**digits) / 10**digits, math.ceil(high * 10**digits) / 10**digits
    return f"{value:{sign}.{digits}f} ({low:{sign}.{digits}f} to {high:{sign}.{digits}f})"


def _people_of(couples: np.ndarray) -> np.ndarray:
    """Return the two people of each couple, as (2, couples), numbered without gaps."""
    ids = np.concatenate([couples >> 32, couples & 0xFFFFFFFF])
    return positions_in(count_labels(ids)[0], ids).reshape(2, -1)


def _sum_by_person(people: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(people.ravel(), np.append(values, values * (people[0] != people[1])))


def _student(freedom: float) -> float:
    """Return the 97.5% quantile of Student's t."""
    from scipy.special import stdtrit  # Only rank 0 comes here, and the import is slow.

    return float(stdtrit(freedom, 0.975))


def _wilson(rate: float, trials: float, z: float) -> tuple[float, float]:
    pull = z * z / trials
    shift = (0.5 - rate) * pull / (1 + pull)
    half = math.sqrt(rate * (1 - rate) * pull + pull * pull / 4) / (1 + pull)
    return max(half - shift, 0), max(half + shift, 0)
