"""The median and spread of one model's scores on one dataset, which place every threshold.

Impostor scores compare images of different people, and genuine scores images of one person.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import median_abs_deviation

from oneflow_face.prepare.audit.store import Store

SAMPLE_SIZE = 50_000

_FEWEST_SCORES = 10
_FEWEST_PEOPLE = 5
"""With fewer people, the scores say more about those people than about the model."""


class RobustStats(NamedTuple):
    """A median and a standard deviation that the dataset's faults hardly move."""

    median: float
    std: float

    @classmethod
    def estimate(cls, scores: np.ndarray, default: "RobustStats") -> "RobustStats":
        """Estimate both from `scores`, or return `default` if there are too few."""
        if len(scores := subsample(scores)) < _FEWEST_SCORES:
            return default
        return cls(float(np.median(scores)), float(median_abs_deviation(scores, scale="normal")))

    def above(self, deviations: float) -> float:
        return self.median + deviations * self.std

    def towards(self, goal: float, share: float) -> float:
        """Return the score that lies `share` of the way from the median to `goal`."""
        return self.median + share * (goal - self.median)


# Trained models give about these. They stand in where a handful of images has no distribution.
USUAL_IMPOSTORS, USUAL_GENUINE = RobustStats(0.0, 0.08), RobustStats(0.6, 0.12)


def subsample(scores: np.ndarray) -> np.ndarray:
    """Take up to `SAMPLE_SIZE` evenly spaced scores, and keep the finite ones."""
    sample = scores[:: len(scores) // SAMPLE_SIZE + 1]
    return sample[np.isfinite(sample)]


def impostor_stats(store: Store) -> RobustStats | None:
    """Measure the cosines between different people's pictures. Too few people give None."""
    random = np.random.default_rng(0)
    # Drawing by person as well as by image keeps one large person from filling the sample.
    places = np.union1d(random.integers(len(store), size=1000), store.sample_by_person(100, random))
    places = places[store.usable[places]]
    places = places[np.unique(store.records["pixels"][places], return_index=True)[1]]
    embeddings, people = store.embeddings[places].astype(np.float32), store.people[places]
    if len(np.unique(people)) < _FEWEST_PEOPLE:
        return None
    cosines = (embeddings @ embeddings.T)[people[:, None] < people]
    return RobustStats.estimate(cosines, USUAL_IMPOSTORS)
