"""Every pair of a set's features, scored in tiles, so that memory does not follow the pairs.

Cosines are rounded up to steps of 2^-22, about the error of a float32 product, and each step has a
counter. Most non-matches lie below a floor that is under every threshold of interest. They are
counted together, and their distribution is taken from the sample. Beside the matrix product, a pair
then costs two comparisons. The counters lie on the device, and only the sample leaves it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from oneflow_face.evaluation.arrays import gather_rows
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.stats.sampler import Sampler
from oneflow_face.evaluation.stats.trials import Scores, Trials
from oneflow_face.inference.tile_device import DeviceArray, TileDevice

_STEPS = 1 << 22
_PILOT_PAIRS = 1 << 14
_PILOT_MARGIN = 2.5
"""Divided by the root of the pilot's size, this is five standard deviations of a share or more."""


@dataclass(frozen=True, eq=False)
class Embedded:
    """Images in the order of their people. Every rank holds all of them."""

    rows: np.ndarray
    people: np.ndarray
    first: np.ndarray
    """Unit float32 features, for the first image of a pair."""
    second: np.ndarray
    """The same array as `first`, unless there are two models. Then both orders of a pair count."""

    def __getitem__(self, which: np.ndarray) -> "Embedded":
        first = self.first[which]
        second = first if self.second is self.first else self.second[which]
        return Embedded(self.rows[which], self.people[which], first, second)

    def pairs(self, same: bool) -> int:
        sizes = np.unique(self.people, return_counts=True)[1]
        squares = int(sizes @ sizes)
        ordered = squares - len(self.rows) if same else len(self.rows) ** 2 - squares
        return ordered // 2 if self.second is self.first else ordered


def score_curve(model: EvalModel, images: Embedded, far: float) -> Trials | None:
    """Count all pairs, exactly up to this FAR, at the equal error rate and at `model.threshold`.

    All ranks call this together, and rank 0 gets the result.
    """
    group, matches = model.context.group, _scan(model, images, same=True)
    floor = group.broadcast_object(matches and _floor(images, matches, far))
    floor = floor if model.threshold is None else min(floor, _step_below(model.threshold))
    others = _scan(model, images, same=False, floor=floor)
    if group.broadcast_object(matches and others and not _reaches(others, matches, far, floor)):
        others = _scan(model, images, same=False)
    return Trials(matches, others) if matches and others else None


def score_threshold(model: EvalModel, images: Embedded, threshold: float) -> Trials | None:
    """Count all pairs as `score_curve` does, but exactly only from this threshold up."""
    matches = _scan(model, images, same=True)
    others = _scan(model, images, same=False, floor=_step_below(threshold))
    return Trials(matches, others) if matches and others else None


def _floor(images: Embedded, matches: Scores, far: float) -> float:
    """Use a pilot sample to find a cosine below the thresholds of this FAR and of equal errors."""
    one, other = np.random.default_rng(0).integers(len(images.rows), size=(2, _PILOT_PAIRS))
    cosines = np.einsum("ij,ij->i", images.first[one], images.second[other])
    falling = np.sort(cosines[images.people[one] != images.people[other]])[::-1]
    size = max(len(falling), 1)
    fars = np.arange(len(falling)) / size - _PILOT_MARGIN / math.sqrt(size)
    low = falling[fars > np.maximum(far, 1 - matches.above(falling) / matches.count)]
    return _step_below(float(low[0])) if len(low) else -math.inf


def _reaches(others: Scores, matches: Scores, far: float, floor: float) -> bool:
    """Tell whether the floor did lie below the thresholds of this FAR and of equal errors."""
    needed = max(far, 1 - matches.share_above(floor))
    return floor == -math.inf or others.share_above(floor) > needed


def _step_below(cosine: float) -> float:
    return (math.floor(cosine * _STEPS) - 1) / _STEPS


def _steps(cosines: np.ndarray) -> np.ndarray:
    return np.ceil(cosines.clip(-1, 1) * _STEPS).astype(np.intp)


def _scan(
    model: EvalModel, images: Embedded, *, same: bool, floor: float = -math.inf
) -> Scores | None:
    """Count the matches or the non-matches. Matches are negated, so the hardest are highest."""
    group, total, sign = model.context.group, images.pairs(same), -1 if same else 1
    device, side = model.device, group.all_reduce_object(model.device.tile, min)
    sampler, counts = Sampler(total, device), device.put(np.zeros(2 * _STEPS + 1, np.int64))
    own = islice(_tiles(images, same, side), group.rank, None, group.size)
    for down, across in model.until_stopped(own):
        hardness = _hardness(images, down, across, same, device)
        sampler.add(hardness, down.start * _padded(images, side) + across.start * side)
        counted = hardness.take(device.flatnonzero(hardness > floor))
        device.tally(counts, counted.clip(-1, 1) * (sign * _STEPS), zero=_STEPS)
    counts = device.fetch(counts)
    sampler.merge_on_rank_0(group)
    used = np.flatnonzero(counts > 0)
    tallies = gather_rows(group, np.column_stack([used - _STEPS, counts[used]]))
    del counts, used
    if group.rank:
        return None

    hardness, places, weights = sampler.sample()
    steps = _steps(sign * hardness)
    if rest := total - int(tallies[:, 1].sum()):
        # Spread the pairs below the floor as the sample is. If it has none, they lie on the floor.
        low = hardness <= floor
        ends = np.append(np.cumsum(weights[low]) * rest // max(weights[low].sum(), 1), rest)
        spread = np.append(steps[low], _steps(np.array(floor))), np.diff(ends, prepend=0)
        tallies = np.concatenate([tallies, np.column_stack(spread)])
    values, slots = np.unique(tallies[:, 0], return_inverse=True)
    sums = np.bincount(slots, tallies[:, 1]).astype(np.int64)
    one, other = _pairs_at(images, places, side)
    return Scores(
        values=values / _STEPS,
        counts=sums,
        cosines=steps / _STEPS,
        weights=weights,
        rows=(images.rows[one], images.rows[other]),
        people=(images.people[one], images.people[other]),
    )


def _tiles(images: Embedded, same: bool, side: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of the tiles that may hold pairs of this kind."""
    count, both_orders = len(images.rows), images.second is not images.first
    for top in range(0, count, side):
        for left in range(0 if both_orders else top, count, side):
            down, across = slice(top, top + side), slice(left, left + side)
            if not same or _share_people(images, down, across):
                yield down, across


def _share_people(images: Embedded, down: slice, across: slice) -> bool:
    """Tell whether a tile's rows and columns have a person in common. Both are sorted."""
    first, second = images.people[down], images.people[across]
    return bool(first[-1] >= second[0] and second[-1] >= first[0])


def _hardness(
    images: Embedded, down: slice, across: slice, same: bool, device: TileDevice
) -> DeviceArray:
    """Return a flat tile on the device, with -inf for all but the pairs of this kind."""
    tile = device.product(device.put(images.first[down]), device.put(images.second[across]))
    if same:
        tile *= -1
    if _share_people(images, down, across):
        matching = device.put(images.people[down])[:, None] == device.put(images.people[across])
        tile[~matching if same else matching] = -np.inf
    if down == across:
        columns = device.put(np.arange(len(tile)))
        rows = columns[:, None]
        tile[rows >= columns if images.second is images.first else rows == columns] = -np.inf
    return tile.reshape(-1)


def _padded(images: Embedded, side: int) -> int:
    return -(-len(images.rows) // side) * side


def _pairs_at(images: Embedded, places: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the images at these places, which count through whole tiles and then a tile's rows."""
    tile, inside = np.divmod(places, side * side)
    top, left = (side * each for each in np.divmod(tile, _padded(images, side) // side))
    down, across = np.divmod(inside, np.minimum(len(images.rows) - left, side))
    return top + down, left + across
