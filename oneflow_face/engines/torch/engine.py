"""The engine interface on PyTorch: a step, and its state as NumPy arrays."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group, require_same
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.data_wait import DataWait
from oneflow_face.engines.interface import Arrays, Rates, StepStats, Teacher
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.saved_teacher import CHECKSUM, check_teacher
from oneflow_face.engines.torch import self_check
from oneflow_face.engines.torch.arrays import to_array, to_tensor
from oneflow_face.engines.torch.behind_host import LateReader
from oneflow_face.engines.torch.collectives import Collectives, join
from oneflow_face.engines.torch.data_wait import GpuDataWait
from oneflow_face.engines.torch.device import Hardware, open_hardware
from oneflow_face.engines.torch.distillation import PROJECTION
from oneflow_face.engines.torch.step import Step
from oneflow_face.models.spec import ModelSpec

log = logging.getLogger(__name__)


class TorchEngine:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        shard: Shard,
        hardware: Hardware,
        collectives: Collectives,
        phases: Phases,
        group: Group | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.phases, group = phases, group or Group()
        self.data_wait = GpuDataWait(group) if hardware.device.type == "cuda" else DataWait()
        self._hardware, self._collectives = hardware, collectives
        self._step = step = Step(settings, spec, shard, hardware, collectives, phases, teacher)
        self._backbone, self._head = step.backbone, step.head
        self._read_votes = LateReader(step.votes) if step.votes.is_cuda else step.votes.item
        self_check.choose_path(step, group)
        graphs = "CUDA graphs" if step.replay.on else ""
        facts = f"torch {torch.__version__}", str(hardware), graphs, collectives.transport
        self.description = ", ".join(filter(None, facts))

    @classmethod
    def open(
        cls,
        settings: Settings,
        spec: ModelSpec,
        context: RankContext,
        shard: Shard,
        teacher: Teacher | None = None,
    ) -> "TorchEngine":
        hardware = open_hardware(settings, context.local_rank, context.local_size)
        phases = Phases(hardware.wait)
        collectives = join(context, hardware.device, phases)
        # Only fp16 scales its gradients, so they cannot be added to those of another precision.
        scaled = {"the use of fp16": hardware.dtype == torch.float16}
        require_same(context.group, scaled, "For GPUs of mixed ages, set precision=fp16.")
        return cls(settings, spec, shard, hardware, collectives, phases, context.group, teacher)

    def step(self, batch: Batch, rates: Rates, vote: bool = False) -> None:
        self._step(batch, rates, vote)
        if failure := self._step.replay.take_failure():
            log.warning(self_check.WITHOUT_REPLAY, failure)

    def any_voted(self) -> bool:
        return self._read_votes() > 0

    def seconds_held_up(self) -> float:
        return self._collectives.stopwatch.seconds()

    def read_stats(self) -> StepStats:
        self._collectives.wait()
        return self._step.scaler.read_stats()

    def broadcast_statistics(self) -> None:
        self._step.statistics.broadcast(self._collectives)

    def measure_statistics(self, batches: Iterable[np.ndarray]) -> None:
        self._step.replay.release()
        self._backbone.measure_statistics(map(self._hardware.upload, batches))

    def embed(self, images: np.ndarray) -> np.ndarray:
        self._step.replay.release()
        return to_array(self._backbone.embed(self._hardware.upload(images)))

    def weights(self) -> Arrays:
        return self._backbone.weights()

    def load_weights(self, weights: Arrays) -> None:
        self._backbone.load_weights(weights)

    def optimiser_state(self) -> Arrays:
        state = {name: to_array(t) for name, t in (self._trained() | self._scalars()).items()}
        distillation = self._step.distillation
        return state | ({CHECKSUM: distillation.checksum} if distillation else {})

    def load_optimiser_state(self, state: Arrays) -> None:
        trained, distillation = self._trained(), self._step.distillation
        checksum = distillation.checksum if distillation else None
        if not check_teacher(state, checksum, may_change=self._step.settings.change_teacher):
            trained = {name: t for name, t in trained.items() if not name.endswith(PROJECTION)}
        scalars = {name: tensor for name, tensor in self._scalars().items() if name in state}
        for name, tensor in (trained | scalars).items():
            tensor.copy_(to_tensor(state[name]))

    def _trained(self) -> dict[str, Tensor]:
        """Return the optimiser's state, and the parameters that are no part of the model."""
        parameters = self._step.distillation.parameters if self._step.distillation else {}
        return self._step.flat.named_state() | {name: p.detach() for name, p in parameters.items()}

    def _scalars(self) -> dict[str, Tensor]:
        scalars = self._step.scaler.state() | {"norm_statistics": self._head.quality.statistics}
        return {f"torch.{name}": tensor for name, tensor in scalars.items()}

    def rows(self, start: int, stop: int) -> Arrays:
        return {name: to_array(view) for name, view in self._head.classes(start, stop).items()}

    def load_rows(self, start: int, rows: Arrays) -> None:
        views = self._head.classes(start, start + len(rows["centres"]))
        for name, array in rows.items():
            views[name].copy_(to_tensor(array))

    def freeze_rows(self, start: int, frozen: np.ndarray) -> None:
        self._head.freeze(start, frozen)

    @contextmanager
    def trace(self, path: Path) -> Iterator[None]:
        """Profile the block. The step's phases become named ranges, which Nsight also sees."""
        cuda = self._hardware.device.type == "cuda"

        @contextmanager
        def label(name: str) -> Iterator[None]:
            nsight = torch.cuda.nvtx.range(name) if cuda else nullcontext()
            with torch.profiler.record_function(name), nsight:
                yield

        with ExitStack() as stack:
            stack.callback(setattr, self.phases, "label", self.phases.label)
            profiler = stack.enter_context(torch.profiler.profile())
            if cuda:
                stack.enter_context(torch.cuda.profiler.profile())
            self.phases.label = label
            yield
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))

    def close(self) -> None:
        self._collectives.close()
