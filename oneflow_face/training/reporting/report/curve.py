"""A run's figure over its steps, in bounded memory."""

import math

import numpy as np

from oneflow_face.pages.charts import Point

MOST_POINTS = 400


class Curve:
    """A curve that averages its points in twos whenever it has too many, and so never grows."""

    def __init__(self) -> None:
        self._sums = np.zeros((MOST_POINTS, 3))  # Each point's count, steps and values.
        self._count = 0
        self.span = 1
        """How many reports one point stands for."""
        self.first = self.last = self.best = (0, -math.inf)

    def add(self, step: int, value: float) -> None:
        if not self._count:
            self.first = step, value
        elif step == self.last[0]:
            return  # A resumed run may score its first step again.
        self.last = step, value
        if value > self.best[1]:
            self.best = self.last
        if self._count == MOST_POINTS * self.span:
            halved = self._sums[::2] + self._sums[1::2]
            self._sums, self.span = np.vstack([halved, np.zeros_like(halved)]), 2 * self.span
        self._sums[self._count // self.span] += 1, step, value
        self._count += 1

    def points(self) -> list[Point]:
        return [(steps / n, values / n) for n, steps, values in self._sums.tolist() if n]
