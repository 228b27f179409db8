"""A step recorded once as CUDA graphs, and then replayed with a few launches.

A graph holds the kernels between two collectives. The collectives stay outside and are called as
usual, so ranks that replay and ranks that do not can take a step together.
"""

import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch

from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.errors import first_line

Work = Callable[[], None]


class Replay:
    def __init__(self, collectives: Collectives) -> None:
        self.on = False
        self._failure: str | None = None
        self._collectives = collectives
        self._key: object = None
        self._pieces: list[Work] = []

    def run(self, work: Work, key: object) -> None:
        """Run `work`, or replay it. While `key` stays equal, it must launch the same kernels.

        It runs once plainly before it is recorded, as compiling and tuning cannot be recorded.
        """
        if not self.on or key != self._key:
            self.release()
            self._key = key if self.on else None
        elif not self._pieces:
            try:
                self._pieces = _Recording(self._collectives).of(work, self._stream)
            except Exception as error:
                self.on, self._failure = False, f"failed to record ({first_line(error)})"
        for piece in self._pieces or [work]:
            piece()

    def take_failure(self) -> str | None:
        """Return why recording failed, if it has since the last call."""
        failure, self._failure = self._failure, None
        return failure

    def release(self) -> None:
        """Drop the graphs, which hold on to their activations' memory, so that other work fits."""
        self._key = None
        if self._pieces:
            torch.cuda.synchronize()
            self._pieces = []
            torch.cuda.empty_cache()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """All recordings share one stream, as cuBLAS never frees a stream's workspace."""
        return torch.cuda.Stream()


class _Recording:
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._pool = torch.cuda.graph_pool_handle()
        self._pieces: list[Work] = []

    def of(self, work: Work, stream: torch.cuda.Stream) -> list[Work]:
        """Record `work` as graphs and collectives in turn. None of them runs yet."""
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        with (
            torch.cuda.stream(stream),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._collectives.defer = self._pause_for
            try:
                self._begin()
                work()
                self._end()
            except Exception:
                self._abandon()
                raise
            finally:
                self._collectives.defer = None
        return self._pieces

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread asks after its events meanwhile.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)

    def _pause_for(self, collective: Work) -> None:
        self._end()
        self._pieces.append(collective)
        self._begin()

    def _abandon(self) -> None:
        """A capture that fails leaves torch's allocator and its generator as if it went on.

        The allocator would then never free a tensor that has crossed streams, and only a capture
        that ends well resets the generator.
        """
        try:
            self._graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError):
            self._pool = torch.cuda.graph_pool_handle()
            self._begin()
            self._graph.capture_end()
