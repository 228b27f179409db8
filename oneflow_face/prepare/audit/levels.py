"""Where the scores of one model on one dataset lie. Every threshold is placed by these."""

from typing import NamedTuple

import numpy as np

from oneflow_face.prepare.audit.store import Store

SAMPLE = 50_000

_FEWEST = 10
FEWEST_PEOPLE = 5
"""With fewer people, the scores say more about those people than about the model."""


class Level(NamedTuple):
    """A median, and a standard deviation that the faults themselves do not sway."""

    middle: float
    spread: float

    @classmethod
    def of(cls, scores: np.ndarray, otherwise: "Level") -> "Level":
        if len(scores := thinned(scores)) < _FEWEST:
            return otherwise
        middle = float(np.median(scores))
        return cls(middle, 1.4826 * float(np.median(abs(scores - middle))))

    def above(self, deviations: float) -> float:
        return self.middle + deviations * self.spread

    def towards(self, goal: float, share: float) -> float:
        return self.middle + share * (goal - self.middle)


# For a handful of images, which have no distribution: about what trained models give.
USUAL_STRANGERS, USUAL_MATCHES = Level(0.0, 0.08), Level(0.6, 0.12)


def thinned(scores: np.ndarray) -> np.ndarray:
    """An even sample of the finite scores."""
    sample = scores[:: len(scores) // SAMPLE + 1]
    return sample[np.isfinite(sample)]


def strangers(store: Store) -> Level | None:
    """The cosines between different pictures under different names, if there are enough people."""
    random = np.random.default_rng(0)
    # The first part is even over images. The second keeps one large person from filling it.
    places = random.integers(len(store), size=1000)
    places = np.union1d(places, store.sample_by_person(100, random))
    places = places[store.sound[places]]
    places = places[np.unique(store.records["pixels"][places], return_index=True)[1]]
    embeddings, people = store.embeddings[places].astype(np.float32), store.people[places]
    if len(np.unique(people)) < FEWEST_PEOPLE:
        return None
    return Level.of((embeddings @ embeddings.T)[people[:, None] < people], USUAL_STRANGERS)
