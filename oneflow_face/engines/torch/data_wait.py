"""The wait for data on a GPU, which goes on with its queue while the host waits for a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from oneflow_face.distributed.group import Group
from oneflow_face.engines.data_wait import DataWait


class GpuDataWait(DataWait):
    """The host queues an event before its wait and another after it, with no work between them.

    A busy GPU passes both at once. The time between them is the part of the wait that it was idle.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        # A blocking event lets the host sleep, and leaves its core to the loader.
        self._before = torch.cuda.Event(enable_timing=True)
        self._after = torch.cuda.Event(enable_timing=True, blocking=True)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._before.record()
        yield
        self._after.record()

    def seconds(self) -> float:
        with self._group.waiting("a collective"):  # Another rank may hold up the previous step.
            self._after.synchronize()
        return self._before.elapsed_time(self._after) / 1000
