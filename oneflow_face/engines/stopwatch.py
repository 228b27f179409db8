"""The total time that a rank spends in some kind of work, such as waiting for other ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """It goes by the host's clock, which is right for work that blocks the host."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    def seconds(self) -> float:
        return self._seconds
