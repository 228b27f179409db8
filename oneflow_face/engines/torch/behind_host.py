"""Reading from a GPU, which runs behind the host, without making the host wait for it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from oneflow_face.engines.stopwatch import Stopwatch


class GpuStopwatch(Stopwatch):
    """It times queued work between two events, and counts that once the GPU has passed both."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count_finished()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._spans.append((start, end))

    def seconds(self) -> float:
        self._count_finished()
        return self._seconds

    def _count_finished(self) -> None:
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self._seconds += start.elapsed_time(end) / 1000


class LateReader:
    """Reads a GPU's scalar one step late. The host leads by one step at most, so it never waits."""

    def __init__(self, scalar: Tensor) -> None:
        self._scalar = scalar
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None

    def __call__(self) -> float:
        """Queue a copy of the scalar, and return the value that the call before copied, or 0."""
        earlier, copied = self._copy, torch.cuda.Event(blocking=True)
        self._copy = self._scalar.to("cpu", non_blocking=True, copy=True), copied
        copied.record()
        if earlier is None:
            return 0
        value, arrived = earlier
        arrived.synchronize()
        return value.item()
