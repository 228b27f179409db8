"""The host's record of finished steps: their losses, the skipped ones and fp16's loss scale."""

import math

import numpy as np

from oneflow_face.engines.interface import (
    FIRST_LOSS_SCALE,
    LARGEST_LOSS_SCALE,
    LOSS_SCALE_PERIOD,
    Arrays,
    StepStats,
)


class LossScaler:
    def __init__(self, half: bool) -> None:
        self._half = half
        self.scale = FIRST_LOSS_SCALE if half else 1.0
        self._good_steps = 0
        self._in_a_row = 0
        self._reset_stats()

    def _reset_stats(self) -> None:
        self._sums, self._applied, self._skipped = np.zeros(3), 0, 0
        self._longest = 0

    def applied(self, loss: float, grad_norm: float, accuracy: float) -> None:
        self._sums += loss, grad_norm, accuracy
        self._applied += 1
        self._in_a_row = 0
        self._good_steps += 1
        if self._half and self._good_steps >= LOSS_SCALE_PERIOD:
            self.scale, self._good_steps = min(self.scale * 2, LARGEST_LOSS_SCALE), 0

    def skipped(self, loss: float) -> None:
        self._skipped += 1
        self._good_steps = 0
        # A finite loss with an overflowing gradient only says that the scale is too high.
        if self.scale > 1 and math.isfinite(loss):
            self.scale /= 2
        else:
            self._in_a_row += 1
            self._longest = max(self._longest, self._in_a_row)

    def read_stats(self) -> StepStats:
        means = (each / self._applied if self._applied else None for each in self._sums.tolist())
        loss, grad_norm, accuracy = means
        stats = StepStats(
            loss, self._skipped, self._longest, grad_norm=grad_norm, accuracy=accuracy
        )
        self._reset_stats()
        return stats

    def state(self) -> Arrays:
        if not self._half:
            return {}
        return {"oneflow.loss_scale": np.array([self.scale, self._good_steps], np.float64)}

    def load_state(self, state: Arrays) -> None:
        if self._half and "oneflow.loss_scale" in state:
            scale, good_steps = state["oneflow.loss_scale"]
            self.scale, self._good_steps = float(scale), int(good_steps)
