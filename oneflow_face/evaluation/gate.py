"""The release gate: does the interval show that a model is at most a tolerance worse than another?

This is a test of non-inferiority. It reads one end of a 95% interval, so a model that is worse by
more than the tolerance passes at most about one time in forty.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import (
    Estimate,
    Interval,
    difference_margin,
    lower_is_better,
    people_for_equal_models,
)

_POWER_Z = 0.8416
"""The normal quantile at 80%, which is the chance that the larger set is to have of deciding."""
_GROWTHS = np.geomspace(1.1, 10_000, 200).tolist()


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The fields of the JSON. The difference is the new model's figure minus the old one's."""

    tolerance: float
    figure: str
    verdict: Literal["pass", "worse", "cannot tell"]
    difference: float | None = None
    interval: Interval | None = None
    more_people: int | None = None
    """About how many more people would decide it, if the difference is as measured."""
    note: str | None = None
    """Why there is no interval, or no count of people."""

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"


def judge(ours: Figure, theirs: Figure, tolerance: float) -> Gate:
    """Judge one figure that the new model and the old one got from the same people."""
    gate = Gate(tolerance=tolerance, figure=ours.key, verdict="cannot tell")
    difference = ours.estimate and theirs.estimate and ours.estimate + theirs.estimate * -1
    if not (difference and difference.margins):
        note = ours.remark or theirs.remark
        if tolerance:
            least = people_for_equal_models(tolerance)
            note = f"{note}; even two models that always agree need about {least:,} people"
        return replace(gate, note=note)
    value = difference.value
    # A model may fail on every image of a few people, none of whom is in this set.
    margin = difference_margin(difference, max(difference.step, difference.person_step))
    room = tolerance + (-value if lower_is_better(ours.key) else value)
    interval = max(value - margin, -1), min(value + margin, 1)
    gate = replace(gate, difference=value, interval=interval)
    if abs(room) > margin:
        return replace(gate, verdict="pass" if room > 0 else "worse")
    if more := _more_people(difference, abs(room)):
        return replace(gate, more_people=more)
    return replace(gate, note="the difference is so near the tolerance that no set would decide it")


def _more_people(difference: Estimate, room: float) -> int | None:
    """Grow the set until the margin would probably be less than `room`. Round to two digits."""
    deviation = math.sqrt(difference.variance)
    # Where a single false accept outweighs a person, the set is short of them, and must double.
    least = 2 if difference.step > 1.01 * difference.person_step else 1
    for growth in _GROWTHS:
        margin = difference_margin(difference, difference.person_step, growth)
        if growth >= least and margin + _POWER_Z * deviation / math.sqrt(growth) < room:
            return math.ceil(float(f"{(growth - 1) * difference.people:.2g}"))
    return None
