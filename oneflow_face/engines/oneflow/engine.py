"""The engine interface on OneFlow."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import require_same
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.collective_check import RunCollective, check_collectives
from oneflow_face.engines.data_wait import DataWait
from oneflow_face.engines.interface import Arrays, Rates, StepStats, Teacher
from oneflow_face.engines.oneflow.runtime import VERSION, start_oneflow
from oneflow_face.engines.oneflow.support import check_settings, choose_device, idle_settings
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.saved_teacher import check_teacher
from oneflow_face.engines.stopwatch import Stopwatch
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec

log = logging.getLogger(__name__)


def join_ranks(settings: Settings, context: RankContext, device: str) -> RunCollective:
    """Start OneFlow on all ranks together, and return the function that runs its collectives."""
    require_same(context.group, {"the device": device}, "Set device=cpu, or mend that node.")
    start_oneflow(settings, context)
    from oneflow_face.engines.oneflow.collectives import run_collective

    return partial(run_collective, device)


class OneFlowEngine:
    """Ranks pass a barrier before OneFlow's collectives.

    OneFlow holds the GIL while it waits for a slow rank, and that would silence the watchdog. The
    barrier before a step carries the votes.
    """

    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        context: RankContext,
        shard: Shard,
        num_classes: int,
        _teacher: Teacher | None = None,  # `check_settings` refuses a job that has one.
    ) -> None:
        check_settings(settings)
        device = choose_device(settings, context.local_rank)
        if idle := idle_settings(settings):
            log.warning("With graph=False these have no effect: %s.", ", ".join(idle))
        run_collective = join_ranks(settings, context, device)
        from oneflow_face.engines.oneflow.step import Stepper

        if context.size > 1:
            check_collectives(context, run_collective)
        half = device == "cuda" and settings.graph and settings.precision != "fp32"
        self._group, self._change_teacher = context.group, settings.change_teacher
        self._stepper = Stepper(settings, spec, shard, num_classes, device, half)
        self._backbone, self._head = self._stepper.backbone, self._stepper.head
        self.phases = Phases(self._settle)
        # Each step waits for the one before, so the host waits only for a loader that is too slow.
        self.data_wait = DataWait()
        self._at_barrier, self._any_voted = Stopwatch(), False
        precision, mode = "fp16" if half else "fp32", "nn.Graph" if settings.graph else "eager"
        self.description = f"OneFlow {VERSION}, {device}, {precision}, {mode}"

    def step(self, batch: Batch, rates: Rates, vote: bool = False) -> None:
        with self.phases("step"):  # A graph runs backbone, head and collectives as one.
            with self._at_barrier.running():
                self._any_voted = self._group.all_reduce_object(vote, any)
            self._stepper.step(batch, rates)

    def any_voted(self) -> bool:
        return self._any_voted

    def seconds_held_up(self) -> float:
        """Only the barrier counts, as OneFlow does not tell its collectives from its kernels."""
        return self._at_barrier.seconds()

    def _settle(self) -> None:
        """Wait for the queued step. A collective that is stuck holds the rank up here."""
        with self._group.waiting("a collective") if self._group.size > 1 else nullcontext():
            self._stepper.settle()

    def read_stats(self) -> StepStats:
        self._settle()
        return self._stepper.scaler.read_stats()

    def broadcast_statistics(self) -> None:
        self._group.barrier()
        self._stepper.broadcast_statistics()

    def measure_statistics(self, batches: Iterable[np.ndarray]) -> None:
        raise UserError("engine=oneflow cannot measure BatchNorm's statistics. Use engine=torch.")

    def embed(self, images: np.ndarray) -> np.ndarray:
        self._settle()
        return self._backbone.embed(images)

    def weights(self) -> Arrays:
        self._settle()
        return self._backbone.weights()

    def load_weights(self, weights: Arrays) -> None:
        self._settle()
        self._backbone.load_weights(weights)

    def optimiser_state(self) -> Arrays:
        self._settle()
        return self._backbone.velocity() | self._stepper.scaler.state()

    def load_optimiser_state(self, state: Arrays) -> None:
        check_teacher(state, None, may_change=self._change_teacher)
        self._settle()
        self._backbone.load_velocity(state)
        self._stepper.scaler.load_state(state)

    def rows(self, start: int, stop: int) -> Arrays:
        return self._head.rows(start, stop)

    def load_rows(self, start: int, rows: Arrays) -> None:
        self._head.load_rows(start, rows)

    def freeze_rows(self, start: int, frozen: np.ndarray) -> None:
        raise UserError("engine=oneflow cannot hold centres still. Use engine=torch.")

    def trace(self, path: Path) -> AbstractContextManager[None]:
        raise UserError("engine=oneflow writes no profiler traces. Use engine=torch.")

    def close(self) -> None:
        self._stepper.close()
