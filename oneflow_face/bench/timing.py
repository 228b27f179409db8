"""Timings that are taken in turns, so that a drifting machine slows every side alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from oneflow_face.bench.options import BenchOptions
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.phases import Phases
from oneflow_face.launch.result import STOPPED_EARLY, StoppedError

Step = Callable[[], object]
Turn = Callable[[], float]
"""Take some steps, and return the seconds of one."""

_FEWEST_TIMINGS, _MOST_TIMINGS = 3, 1000
_SPLIT_SHARE = 0.2  # Timing the phases gets this share of the time that was asked for.


def turn_of(step: Step, wait: Step, burst: int = 1) -> Turn:
    """Make a turn that queues `burst` steps before it waits, so the host runs ahead of a GPU."""

    def turn() -> float:
        started = time.perf_counter()
        for _ in range(burst):
            step()
        wait()
        return (time.perf_counter() - started) / burst

    return turn


@dataclass(frozen=True)
class Clock:
    """All ranks call its methods together. A timing is that of the slowest rank."""

    options: BenchOptions
    context: RankContext

    def warm_up(self, turn: Turn) -> float:
        """Take the untimed turns, and return their seconds, which include any compilation."""
        self.context.expects_slow_work, started = True, time.perf_counter()
        for _ in range(self.options.warm_up):
            self._slowest(turn())
        self.context.expects_slow_work = False
        return time.perf_counter() - started

    def interleave(self, turns: Mapping[str, Turn]) -> dict[str, list[float]]:
        timings: dict[str, list[float]] = {name: [] for name in turns}
        started, count = time.perf_counter(), 0
        while not self._enough(count, self._slowest(time.perf_counter() - started)):
            for name, turn in turns.items():
                timings[name].append(self._slowest(turn()))
            count += 1
        return timings

    def split(self, step: Step, phases: Phases) -> dict[str, float]:
        """Take separate steps, and return this rank's median milliseconds in each phase."""
        seen: list[dict[str, float]] = []
        started, phases.timed = time.perf_counter(), True
        while len(seen) < (self.options.steps or _MOST_TIMINGS):
            phases.seconds.clear()
            step()
            seen.append(dict(phases.seconds))
            if self._slowest(time.perf_counter() - started) > self.options.seconds * _SPLIT_SHARE:
                break
        phases.timed = False
        return {name: 1000 * median(each[name] for each in seen) for name in seen[0]}

    def _enough(self, count: int, elapsed: float) -> bool:
        if self.options.steps:
            return count >= self.options.steps
        in_time = elapsed < self.options.seconds and count < _MOST_TIMINGS
        return count >= _FEWEST_TIMINGS and not in_time

    def _slowest(self, seconds: float) -> float:
        slowest, stop = self.context.group.all_reduce_object(
            [seconds, self.context.stop.is_set()], lambda said: np.max(said, 0).tolist()
        )
        self.context.beat()
        if stop:
            raise StoppedError(STOPPED_EARLY.message)
        return slowest


def peak_host_bytes() -> int:
    """Read this process's peak resident size. getrusage would count its parent's too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def summarise(seconds: Sequence[float], images: int) -> dict[str, Any]:
    low, middle, high = np.percentile(seconds, [10, 50, 90]).tolist()
    return {
        "images_per_s": images / middle,
        "step_ms": 1000 * middle,
        "step_ms_p10": 1000 * low,
        "step_ms_p90": 1000 * high,
        "timings": len(seconds),
    }
