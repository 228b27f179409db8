"""Named parts of a step, for profiler traces and for the benchmark's split of its time."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class Phases:
    """`with phases("head"): ...` costs next to nothing until a profiler or a timer is set."""

    def __init__(self, wait_for_device: Callable[[], None] = lambda: None) -> None:
        self.label: Callable[[str], AbstractContextManager[object]] = nullcontext
        self.timed = False
        """If set, every phase begins and ends by waiting for the device, so nothing overlaps."""
        self.seconds: dict[str, float] = defaultdict(float)
        """The time in each phase, without the phases that are nested in it."""
        self._wait_for_device = wait_for_device
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._add_elapsed()
        self._open.append(name)
        try:
            with self.label(name):
                yield
        finally:
            self._add_elapsed()
            self._open.pop()

    def _add_elapsed(self) -> None:
        if self.timed:
            self._wait_for_device()
            now = time.perf_counter()
            if self._open:
                self.seconds[self._open[-1]] += now - self._since
            self._since = now
