"""The engine interface on OneFlow."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import require_same
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.collective_trial import try_collectives
from oneflow_face.engines.data_wait import DataWait
from oneflow_face.engines.interface import Arrays, Rates, StepStats
from oneflow_face.engines.oneflow.runtime import VERSION, start_oneflow
from oneflow_face.engines.oneflow.support import check_settings, choose_device, idle_settings
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.saved_teacher import check_teacher
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec

log = logging.getLogger(__name__)


class OneFlowEngine:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        context: RankContext,
        shard: Shard,
        num_classes: int,
    ) -> None:
        check_settings(settings)
        device = choose_device(settings, context.local_rank)
        require_same(context.group, {"the device": device}, "Set device=cpu, or mend that node.")
        if idle := idle_settings(settings):
            log.warning("With graph=False these have no effect: %s.", ", ".join(idle))
        start_oneflow(settings, context)
        from oneflow_face.engines.oneflow.collectives import exchange
        from oneflow_face.engines.oneflow.step import Stepper

        if context.size > 1:
            try_collectives(context, partial(exchange, device))
        half = device == "cuda" and settings.graph and settings.precision != "fp32"
        self._group, self._change_teacher = context.group, settings.change_teacher
        self._stepper = Stepper(settings, spec, shard, num_classes, device, half)
        self._backbone, self._head = self._stepper.backbone, self._stepper.head
        self._scaler = self._stepper.scaler
        self.phases = Phases(self._settle)
        # Each step waits for the one before, so the host waits only for a loader that is too slow.
        self.data_wait = DataWait()
        precision, mode = "fp16" if half else "fp32", "nn.Graph" if settings.graph else "eager"
        self.description = f"OneFlow {VERSION}, {device}, {precision}, {mode}"

    def step(self, batch: Batch, rates: Rates) -> None:
        with self.phases("step"):  # A graph runs backbone, head and exchanges as one.
            self._wait_for_ranks()
            self._stepper.step(batch, rates)

    def _wait_for_ranks(self) -> None:
        """Wait for slow ranks here. OneFlow would hold the GIL, and silence the watchdog."""
        self._group.barrier()

    def _settle(self) -> None:
        """A step is only queued, so this is where its collectives hold a rank up."""
        with self._group.waiting("a collective") if self._group.size > 1 else nullcontext():
            self._stepper.settle()

    def read_stats(self) -> StepStats:
        self._settle()
        return self._scaler.read_stats()

    def broadcast_statistics(self) -> None:
        self._wait_for_ranks()
        self._stepper.broadcast_statistics()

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
        return self._backbone.velocity() | self._scaler.state()

    def load_optimiser_state(self, state: Arrays) -> None:
        check_teacher(state, None, may_change=self._change_teacher)
        self._settle()
        self._backbone.load_velocity(state)
        self._scaler.load_state(state)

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
