"""How long a step's device stood idle because its batch was late."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

QUEUED_UPLOADS = 2
"""The most uploads that a GPU holds: that of the step that has begun, and that of the next."""


class DataWait:
    """By the host's clock, which suits a device that does not run behind the host."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The caller fetches a batch inside this block."""
        started = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - started

    def seconds(self) -> float:
        """The wait for the last batch. Call it after queueing that batch's step.

        It returns once the device has reached that step, so the host leads by one step at most.
        """
        return self._seconds
