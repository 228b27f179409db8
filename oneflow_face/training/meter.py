"""A job's speed and its wait for data, and which rank holds the others back."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oneflow_face.distributed.group import Group

log = logging.getLogger(__name__)

_BEHIND = 0.15
"""A rank lags in an interval if the others wait for it for this share of the time."""
# It is named once it has lagged without a break for all three of these.
_LASTING_REPORTS = 3
_LASTING_STEPS = 30
_LASTING_SECONDS = 10


class Timing(NamedTuple):
    """One rank's seconds between two reports."""

    own: float
    """The interval without this rank's wait for the others. With it, all take equally long."""
    data_wait: float
    host: str


class Meter:
    """Times the steps between two reports. `held_up` is `Engine.seconds_held_up`."""

    def __init__(self, group: Group, global_batch: int, held_up: Callable[[], float]) -> None:
        self._group, self._global_batch, self._held_up = group, global_batch, held_up
        self._stragglers = Stragglers(group.names)
        self.restart()

    def restart(self) -> None:
        """Begin a new timing interval, so that a save or a validation does not count."""
        self._since, self._held_up_before = time.perf_counter(), self._held_up()
        self._steps, self._data_wait = 0, 0.0

    def count_step(self, data_wait: float) -> None:
        """`data_wait` is the seconds for which this rank's device waited for the step's batch."""
        self._steps += 1
        self._data_wait += data_wait

    def speed(self) -> tuple[float, float]:
        """Return the interval's images per second, and its share of waiting for data.

        All ranks call this together. On rank 0, the share is that of the rank that waited most.
        """
        seconds = time.perf_counter() - self._since
        held_up = self._held_up() - self._held_up_before
        own = Timing(own=seconds - held_up, data_wait=self._data_wait, host=socket.gethostname())
        ranks = list(map(Timing._make, self._group.gather_object(own)))
        if len(ranks) > 1:
            self._stragglers.watch(ranks, self._steps, seconds)
        data_wait = max(rank.data_wait for rank in ranks or [own])
        return self._steps * self._global_batch / seconds, min(data_wait / seconds, 1)


class Stragglers:
    """Names a rank that is steadily slower than the others, once."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._named = np.zeros(len(names), bool)
        # For each rank since it last kept up: reports, steps, seconds, its lag, and that from data.
        self._streaks = np.zeros((5, len(names)))

    def watch(self, ranks: Sequence[Timing], steps: int, seconds: float) -> None:
        lag = _above_lower_quartile([rank.own for rank in ranks])
        data_lag = _above_lower_quartile([rank.data_wait for rank in ranks])
        self._streaks += np.broadcast_arrays(1, steps, seconds, lag, data_lag)
        self._streaks *= lag > _BEHIND * seconds
        reports, all_steps, all_seconds, lag, data_lag = self._streaks
        slow = (
            (reports >= _LASTING_REPORTS)
            & (all_steps >= _LASTING_STEPS)
            & (all_seconds >= _LASTING_SECONDS)
            & ~self._named
        )
        if not slow.any():
            return
        self._named |= slow
        rank = int(np.argmax(lag * slow))
        if data_lag[rank] > lag[rank] / 2:
            cause = "It waits for data, so check that node's disk and its free cores."
        else:
            cause = "It computes more slowly, so check its device for throttling and other work."
        others = f" {slow.sum() - 1} more rank(s) lag too." if slow.sum() > 1 else ""
        log.warning(
            f"The slowest for {all_steps[rank]:.0f} steps has been {self._names[rank]}, on the "
            f"host {ranks[rank].host}. The others wait for it {lag[rank] / all_seconds[rank]:.0%} "
            f"of the time. {cause}{others}"
        )


def _above_lower_quartile(seconds: Sequence[float]) -> np.ndarray:
    """Subtract the lower quartile, as the median would hide a slow node among two."""
    return np.array(seconds) - np.quantile(seconds, 0.25, method="lower")
