"""How often stored thresholds hold on other people, and how often the release gate errs.

    python -m tests.evaluation.release_simulation [TRIALS]

The people are those of `simulation.py`, whose true rates are known.
"""

import sys
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from scipy.optimize import brentq
from scipy.stats import norm

from oneflow_face.evaluation.gate import judge
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import ClusteredSample
from oneflow_face.evaluation.stats.rates import steady_fold_hits
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.evaluation.thresholds import thresholds_of
from tests.evaluation.simulation import MATCH, NON_MATCH, World, draw

WORLDS = {
    "all pairs, 40 people": World(40, 10, 0.1, 0.4),
    "all pairs, 120 people": World(120, 4, 0.1, 0.3),
    "500 + 500 listed pairs": World(600, 4, 0.1, 0.3, listed=500),
}


def trials_of(labels, rows, cosines):
    people = labels[rows[0]], labels[rows[1]]
    return Trials.listed(cosines, people[0] == people[1], rows, people)


def threshold_coverage(world, repeats, seed=0):
    """For each FAR, how often the intervals hold the true FAR, and a new set's FAR and TAR."""
    random, found = np.random.default_rng(seed), {}
    for _ in range(repeats):
        own, other = (
            trials_of(labels, rows, cosines[0])
            for labels, rows, cosines, _ in (draw(world, random), draw(world, random))
        )
        for stored in thresholds_of(own):
            threshold = stored["threshold"]
            checks = (
                (1 - NON_MATCH.cdf(threshold), stored["far_interval"]),
                (other.non_matches.share_above(threshold), stored["far_interval"]),
                (other.matches.share_above(threshold), stored["tar_interval"]),
            )
            held = [low <= rate <= high for rate, (low, high) in checks]
            found.setdefault(stored["far"], []).append(held)
    return {far: np.mean(held, axis=0) for far, held in found.items()}


@dataclass(frozen=True)
class Release:
    """A new model whose figure is `loss` below the old one's: listed accuracy, or TAR at 0.01."""

    world: World
    loss: float
    agreement: float = 0.8
    whole_people: bool = False
    """Whether the loss is a few people whom it never accepts, and not lower cosines for all."""

    def _truth(self, shift=0.0):
        match = NormalDist(MATCH.mean - shift, MATCH.stdev)
        if not self.world.listed:
            return 1 - match.cdf(NON_MATCH.inv_cdf(0.99))
        grid = np.linspace(0, 0.4, 401)
        right = norm.cdf(grid, 0, NON_MATCH.stdev) + norm.sf(grid, match.mean, match.stdev)
        return right.max() / 2

    def gates(self, tolerance, repeats, random):
        old = self._truth()
        shift = brentq(lambda shift: old - self._truth(shift) - self.loss, -0.1, 0.3)
        for _ in range(repeats):
            labels, rows, cosines, _ = draw(self.world, random, self.agreement)
            first, second = labels[rows[0]], labels[rows[1]]
            if self.whole_people:
                lost = random.random(self.world.people) < self.loss / old
                cosines[0, (first == second) & lost[first]] = -1
            else:
                cosines[0, first == second] -= shift
            order = random.permutation(len(first)) if self.world.listed else None
            figures = (self._figure(labels, rows, each, order) for each in cosines)
            yield judge(*figures, tolerance)

    def _figure(self, labels, rows, cosines, order):
        if not self.world.listed:
            return Figure("tar", trials_of(labels, rows, cosines).tar_at(0.01))
        first, second = labels[rows[0][order]], labels[rows[1][order]]
        hits = steady_fold_hits(cosines[order], first == second, 10)
        return Figure("accuracy", ClusteredSample(first, second).mean(hits))


def pass_rate(release, tolerance, repeats, seed=0):
    gates = release.gates(tolerance, repeats, np.random.default_rng(seed))
    return np.mean([gate.ok for gate in gates])


def advice_outcome(release, tolerance, repeats, seed=0):
    """Take the median advice of the sets that cannot tell, and try sets of that size."""
    random, world = np.random.default_rng(seed), release.world
    gates = release.gates(tolerance, repeats, random)
    advice = [gate.more_people for gate in gates if gate.more_people]
    growth = 1 + np.median(advice) / world.people
    listed = world.listed and round(world.listed * growth)
    larger = replace(world, people=round(world.people * growth), listed=listed)
    gates = replace(release, world=larger).gates(tolerance, repeats, random)
    return np.percentile(advice, [25, 50, 75]), np.mean([gate.ok for gate in gates])


def main(repeats):
    for title, world in WORLDS.items():
        print(title)
        for far, held in threshold_coverage(world, repeats).items():
            text = "  FAR {:g} holds the true FAR {:.1%}, a new FAR {:.1%} and a new TAR {:.1%}"
            print(text.format(far, *held))
        for tolerance in (0.02,) if world.listed else (0.05, 0.12):
            releases = [Release(world, tolerance), Release(world, tolerance, 0.99)]
            releases += [] if world.listed else [Release(world, tolerance, 1, whole_people=True)]
            rates = ", ".join(f"{pass_rate(each, tolerance, repeats):.1%}" for each in releases)
            print(f"  a loss of {tolerance:g} passes that tolerance: {rates}", flush=True)
        tolerance = 0.01 if world.listed else 5 / world.people
        quartiles, passed = advice_outcome(Release(world, 0), tolerance, repeats // 5)
        print(f"  equal models at {tolerance:.3f}: {quartiles} more people, and {passed:.0%} pass")


if __name__ == "__main__":
    main(int([*sys.argv, 1000][1]))
