"""How long a step's device stood idle because its batch was late."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

QUEUED_UPLOADS = 2
"""A GPU holds at most two uploaded batches: the current step's and the next one's."""


class DataWait:
    """Time the wait by the host's clock. That is right for a device that keeps up with the host."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The caller fetches a batch inside this block."""
        started = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - started

    def seconds(self) -> float:
        """Return the wait for the last batch. Call this after queueing that batch's step.

        It returns once the device has reached that step, so the host leads by one step at most.
        """
        return self._seconds
