"""How often intervals cover a known truth, and how often equal models are called different.

    python -m tests.evaluation.simulation [TRIALS]

Scores are normal, so the true rates follow from their means and spreads. They are made of effects
of each person, couple of people, image and pair, so pairs are as dependent as real ones.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from oneflow_face.evaluation.stats.intervals import ClusteredSample, compare, mean
from oneflow_face.evaluation.stats.trials import Trials

MATCH, NON_MATCH = NormalDist(0.4, 0.14), NormalDist(0, 0.1)
THRESHOLD = 0.22
_AGREEMENT = 0.8
"""The correlation of the two models' effects."""


@dataclass(frozen=True)
class World:
    people: int
    most_images: int
    """Each person has from 2 to this many."""
    person: float
    """The share of a non-match's variance that each of its people causes."""
    couple: float
    listed: int | None = None
    """Pairs of each kind, if not all are scored."""
    fars: tuple[float, ...] = (1e-3, 1e-2)


WORLDS = {
    "all pairs, 40 people": World(40, 14, 0.1, 0.4),
    "all pairs, 150 people": World(150, 4, 0.1, 0.3, fars=(1e-4, 1e-3, 1e-2)),
    "all pairs, no person effect": World(100, 4, 0, 0),
    "all pairs, sampled": World(250, 6, 0.05, 0.3, fars=(1e-4, 1e-3, 1e-1)),
    "3,000 + 3,000 listed pairs": World(1000, 6, 0.1, 0.3, listed=3000),
}


def truth(world):
    tars = {f"tar_at_far_{far:g}": 1 - MATCH.cdf(NON_MATCH.inv_cdf(1 - far)) for far in world.fars}
    return tars | {
        "eer": NormalDist().cdf(-MATCH.mean / (MATCH.stdev + NON_MATCH.stdev)),
        "auc": 1 - (MATCH - NON_MATCH).cdf(0),
        "far": 1 - NON_MATCH.cdf(THRESHOLD),
        "frr": MATCH.cdf(THRESHOLD),
        "accuracy": (NON_MATCH.cdf(THRESHOLD) + 1 - MATCH.cdf(THRESHOLD)) / 2,
        "rank1": 1 - NormalDist().cdf(-1),
    }


def draw(world, random, agreement=_AGREEMENT):
    """A new set of people: their labels, the pairs, and two equal models' cosines and hits."""
    labels = np.repeat(
        np.arange(world.people), random.integers(2, world.most_images + 1, world.people)
    )
    if world.listed:
        near = np.flatnonzero(labels[:-1] == labels[1:]), np.flatnonzero(labels[:-2] == labels[2:])
        matches = random.permutation(np.hstack([[at, at + k] for k, at in enumerate(near, 1)]).T)
        others = random.integers(len(labels), size=(2 * world.listed, 2))
        others = others[labels[others[:, 0]] < labels[others[:, 1]]]
        count = min(len(matches), len(others), world.listed)
        first, second = np.vstack([matches[:count], others[:count]]).T
    else:
        first, second = np.triu_indices(len(labels), 1)
    a, b = labels[first], labels[second]

    def effects(count):
        one, other = random.standard_normal((2, count), np.float32)
        return np.stack([one, agreement * one + (1 - agreement**2) ** 0.5 * other])

    own, image, pair = effects(world.people), effects(len(labels)), effects(len(a))
    likeness = 0.5 * own + 0.75**0.5 * effects(world.people)
    couples = effects(min(world.people**2, 100_003))
    rest = 1 - 2 * world.person - world.couple
    different = (
        world.person**0.5 * (likeness[:, a] + likeness[:, b])
        + world.couple**0.5 * couples[:, (a * world.people + b) % couples.shape[1]]
        + rest**0.5 * pair
    )
    same = 0.4**0.5 * own[:, a] + 0.2**0.5 * (image[:, first] + image[:, second] + pair)
    cosines = np.where(a == b, MATCH.mean + MATCH.stdev * same, NON_MATCH.stdev * different)
    hits = 0.5**0.5 * (own[:, labels] + image) > -1
    return labels, (first, second), cosines, hits


def two_models(world, random):
    """The estimates of two equally good models on one new set of people."""
    labels, (first, second), cosines, hits = draw(world, random)
    a, b = labels[first], labels[second]
    for scores, found in zip(cosines, hits, strict=True):
        trials = Trials.listed(scores, a == b, (first, second), (a, b))
        estimates = {f"tar_at_far_{far:g}": trials.tar_at(far) for far in world.fars}
        estimates |= {"eer": trials.eer(), "far": trials.far(THRESHOLD)}
        estimates |= {"frr": trials.frr(THRESHOLD), "rank1": mean(found, labels)}
        if world.listed:
            right = ClusteredSample(a, b).mean((scores > THRESHOLD) == (a == b))
            estimates |= {"auc": trials.auc(), "accuracy": right}
        yield estimates


def simulate(world, trials, seed=0):
    """For each figure, the share of intervals that cover, and of verdicts that are false."""
    random, true = np.random.default_rng(seed), truth(world)
    covered, different = Counter(), Counter()
    for _ in range(trials):
        ours, theirs = two_models(world, random)
        for name in ours:
            for low, high in (ours[name].interval(), theirs[name].interval()):
                covered[name] += low <= true[name] <= high
            different[name] += compare(name, ours[name], theirs[name])["verdict"] != "cannot tell"
    return {name: (covered[name] / (2 * trials), different[name] / trials) for name in covered}


if __name__ == "__main__":
    for title, world in WORLDS.items():
        print(title)
        for name, (covers, false) in simulate(world, int([*sys.argv, 1000][1])).items():
            print(f"  {name:18} covers {covers:.1%}, called different {false:.1%}", flush=True)
