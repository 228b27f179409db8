"""What the host remembers of finished steps: the tally and the loss scale."""

import math

import numpy as np

from oneflow_face.engines.interface import Arrays, StepStats

_FIRST_SCALE = 2.0**12
_LARGEST_SCALE = 2.0**24
_GROWTH_PERIOD = 2000


class LossScaler:
    def __init__(self, half: bool) -> None:
        self._half = half
        self.scale = _FIRST_SCALE if half else 1.0
        self._good_steps = 0
        self._in_a_row = 0
        self._start_tally()

    def _start_tally(self) -> None:
        self._total, self._applied, self._skipped = 0.0, 0, 0
        self._longest = 0

    def applied(self, loss: float) -> None:
        self._total += loss
        self._applied += 1
        self._in_a_row = 0
        self._good_steps += 1
        if self._half and self._good_steps >= _GROWTH_PERIOD:
            self.scale, self._good_steps = min(self.scale * 2, _LARGEST_SCALE), 0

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
        loss = self._total / self._applied if self._applied else None
        stats = StepStats(loss, self._skipped, self._longest)
        self._start_tally()
        return stats

    def state(self) -> Arrays:
        if not self._half:
            return {}
        return {"oneflow.loss_scale": np.array([self.scale, self._good_steps], np.float64)}

    def load_state(self, state: Arrays) -> None:
        if self._half and "oneflow.loss_scale" in state:
            scale, good_steps = state["oneflow.loss_scale"]
            self.scale, self._good_steps = float(scale), int(good_steps)
