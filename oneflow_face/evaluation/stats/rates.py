"""Figures from the cosines of pairs, by the ten-fold protocol that InsightFace publishes with.

The protocol searches grids of squared distances between unit vectors, `2 - 2 * cosine`, and calls
a pair the same person when it is strictly nearer than the threshold.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

_ACCURACY_GRID = np.arange(0, 4, 0.01)
_FAR_GRID = np.arange(0, 4, 0.001)
_STEADY_BINS, _STEADY_WIDTH = 4000, 0.25
"""The smoothing's width is this share of the cosines' deviation within each kind of pair."""


@dataclass(frozen=True)
class OperatingPoint:
    """The shares of matches and of non-matches that lie above a cosine threshold."""

    tar: float
    far: float
    """The rate that was reached, which is only near the one that was asked for."""
    threshold: float


Points = Mapping[float, OperatingPoint | str]
"""For each FAR that was asked for, its point or the reason why it has none."""


def fold_accuracies(cosines: np.ndarray, same: np.ndarray, folds: int) -> np.ndarray:
    return np.array([fold.mean() for fold in fold_hits(cosines, same, folds)])


def fold_hits(cosines: np.ndarray, same: np.ndarray, folds: int) -> list[np.ndarray]:
    """Mark each fold's correct pairs, at the first threshold that is best on the other folds."""
    distances = _distances(cosines)
    hits = []
    for train, test in _folds(len(same), folds):
        threshold = _ACCURACY_GRID[_correct(distances[train], same[train]).argmax()]
        hits.append((distances[test] < threshold) == same[test])
    return hits


def steady_fold_hits(cosines: np.ndarray, same: np.ndarray, folds: int) -> np.ndarray:
    """Mark the correct pairs as `fold_hits` does, but at the peak of a smoothed accuracy curve.

    The plain curve is flat and jagged at its top. A tiny change to a model can move its peak far,
    and the accuracy by a point, which no paired interval allows for.
    """
    from scipy.ndimage import gaussian_filter1d  # Slow to load.

    spread = np.sqrt((cosines[same].var() + cosines[~same].var()) / 2)
    edges = np.linspace(cosines.min() - 1e-6, cosines.max() + 1e-6, _STEADY_BINS + 1)
    width = max(_STEADY_WIDTH * spread / (edges[1] - edges[0]), 1)
    hits = np.empty(len(same), bool)
    for train, test in _folds(len(same), folds):
        gains, _ = np.histogram(cosines[train], edges, weights=np.where(same[train], -1.0, 1.0))
        correct = gaussian_filter1d(gains.cumsum(), width, mode="nearest")
        hits[test] = (cosines[test] > edges[1 + correct.argmax()]) == same[test]
    return hits


def best_threshold(cosines: np.ndarray, same: np.ndarray) -> float:
    """Return the middle of the first run of cosine thresholds that are best on all pairs."""
    correct = _correct(_distances(cosines), same)
    first = correct.argmax()
    length = np.append(correct[first:] == correct[first], False).argmin()
    return round(float(1 - _ACCURACY_GRID[first : first + length].mean() / 2), 6)


def fewest_errors(scores: np.ndarray, same: np.ndarray) -> float:
    """Return the middle of the first gap between scores of any scale that has the fewest errors."""
    values, places = np.unique(scores, return_inverse=True)
    best = int(np.bincount(places, np.where(same, 1, -1)).cumsum().argmin())
    return float(values[best : best + 2].mean())


def fold_operating_point(
    cosines: np.ndarray, same: np.ndarray, folds: int, far: float
) -> OperatingPoint | None:
    """Set the threshold for `far` on the other folds, try it on each fold, and take the means.

    A fold without both kinds of pair is passed over. None means that no fold was left.
    """
    distances = _distances(cosines)
    points = []
    for train, test in _folds(len(same), folds):
        if same[train].all() or same[test].all() or not same[test].any():
            continue
        threshold = _distance_at(distances[train & ~same], far)
        accepted = distances < threshold
        points.append(
            (accepted[test & same].mean(), accepted[test & ~same].mean(), 1 - threshold / 2)
        )
    return OperatingPoint(*np.mean(points, axis=0).tolist()) if points else None


def pairs_needed(far: float) -> int:
    """Return the fewest non-matching pairs among which one false accept is no more than `far`."""
    return math.ceil(round(1 / far, 6))


def too_small(far: float, different: int) -> str | None:
    """Say why `different` non-matching pairs are too few for this FAR, or return None."""
    if different >= pairs_needed(far):
        return None
    return (
        f"the set is too small: it has {different:,} non-matching pairs, "
        f"and this FAR needs at least {pairs_needed(far):,}"
    )


def summarise_points(points: Points) -> dict[str, float]:
    return {
        f"tar_at_far_{far:g}": point.tar
        for far, point in points.items()
        if isinstance(point, OperatingPoint)
    }


def tabulate_points(points: Points) -> dict[str, dict[str, Any]]:
    return {
        f"{far:g}": {"tar": None, "note": point} if isinstance(point, str) else asdict(point)
        for far, point in points.items()
    }


def roc_points(cosines: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (FAR, TAR, cosine threshold) at the corners of the ROC curve, by rising FAR."""
    # scikit-learn takes a second to import, and only rank 0 comes here.
    from sklearn.metrics import roc_curve

    return roc_curve(same, cosines)


def area_under(far: np.ndarray, tar: np.ndarray) -> float:
    return float(np.diff(far) @ (tar[1:] + tar[:-1]) / 2)


def _distances(cosines: np.ndarray) -> np.ndarray:
    return np.maximum(2 - 2 * cosines.astype(np.float64), 0)


def _folds(count: int, folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return masks (train, test) over contiguous blocks. A single fold is tested on itself."""
    blocks = np.array_split(np.arange(count), folds)
    tests = [np.isin(np.arange(count), block) for block in blocks]
    return [(~test if folds > 1 else test, test) for test in tests]


def _nearer(distances: np.ndarray, grid: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(distances), grid, side="left")


def _correct(distances: np.ndarray, same: np.ndarray) -> np.ndarray:
    rejected = (~same).sum() - _nearer(distances[~same], _ACCURACY_GRID)
    return _nearer(distances[same], _ACCURACY_GRID) + rejected


def _distance_at(different: np.ndarray, far: float) -> float:
    """Interpolate from the last grid point within `far` to the next; 0 if `far` is not reached."""
    rates = _nearer(different, _FAR_GRID) / len(different)
    if rates[-1] < far:
        return 0.0
    last = np.searchsorted(rates, far, side="right") - 1
    return float(np.interp(far, rates[last : last + 2], _FAR_GRID[last : last + 2]))
