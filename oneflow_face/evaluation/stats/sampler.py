"""A sample of any number of scores, in which the highest are all kept and lower ones ever fewer.

Level 0 keeps the highest scores, level 1 the highest of a random eighth, and so on, until a level
has room for all that it sees. So every tail is known to about the same relative precision.
"""

import numpy as np

from oneflow_face.distributed.group import Group
from oneflow_face.evaluation.arrays import gather_rows
from oneflow_face.inference.tile_device import HOST, DeviceArray, TileDevice

KEPT = 1 << 17
"""Each level keeps this many scores."""
_THINNING = 8


class Sampler:
    def __init__(self, total: int, device: TileDevice = HOST) -> None:
        self._device = device
        levels = 1
        while total > KEPT * _THINNING ** (levels - 1):
            levels += 1
        self._cuts = [-np.inf] * levels
        self._kept = [[np.empty((0, 2))] for _ in range(levels)]
        """Rows of (score, place), for the scores above the level's cut."""
        self._sizes = [0] * levels

    def add(self, scores: DeviceArray, start: int) -> None:
        """Add flat scores that lie on the device. A score of -inf is ignored.

        The scores' places count from `start`, which also seeds the draw. Two models are therefore
        sampled at the same places, whichever rank scores them.
        """
        device = self._device
        high = device.flatnonzero(scores > self._cuts[0])
        self._keep(0, device.fetch(scores[high]), start + device.fetch(high))
        if len(self._cuts) == 1:
            return
        random = np.random.default_rng(start)
        places = device.draw(random, len(scores), random.binomial(len(scores), 1 / _THINNING))
        scores = scores.take(places)
        for level in range(1, len(self._cuts)):
            high = device.flatnonzero(scores > self._cuts[level])
            self._keep(level, device.fetch(scores[high]), start + device.fetch(places[high]))
            scores = scores[: random.binomial(len(scores), 1 / _THINNING)]

    def merge_on_rank_0(self, group: Group) -> None:
        """Leave on rank 0 the sample that a single sampler would hold of all ranks' scores."""
        for level in range(len(self._cuts)):
            self._prune(level)
            self._cuts[level] = group.all_reduce_object(self._cuts[level], max)
            self._kept[level] = [gather_rows(group, self._prune(level))]

    def sample(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the scores in falling order, their places, and how many scores each stands for."""
        kept, ceiling = [], np.inf
        for level in range(len(self._cuts)):
            rows = self._prune(level)
            kept.append(rows[rows[:, 0] <= ceiling])
            ceiling = min(ceiling, self._cuts[level])
        weights = np.repeat(_THINNING ** np.arange(len(kept)), [len(rows) for rows in kept])
        scores, places = np.concatenate(kept).T
        order = np.argsort(places)
        order = order[np.argsort(-scores[order], kind="stable")]
        return scores[order], places[order].astype(np.int64), weights[order]

    def _keep(self, level: int, scores: np.ndarray, places: np.ndarray) -> None:
        if len(scores):
            self._kept[level].append(np.column_stack([scores.astype(np.float64), places]))
            self._sizes[level] += len(scores)
        if self._sizes[level] > 2 * KEPT:
            self._prune(level)

    def _prune(self, level: int) -> np.ndarray:
        rows = np.concatenate(self._kept[level])
        if len(rows) > KEPT and level < len(self._cuts) - 1:
            cut = float(np.partition(rows[:, 0], -KEPT - 1)[-KEPT - 1])
            self._cuts[level] = max(self._cuts[level], cut)
        rows = rows[rows[:, 0] > self._cuts[level]]
        self._kept[level], self._sizes[level] = [rows], len(rows)
        return rows
