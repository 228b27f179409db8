"""The torch engine's whole step and its head alone, beside bare matrix products."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from oneflow_face.bench.timing import Step
from oneflow_face.bench.torch.baseline import Baseline
from oneflow_face.bench.workload import LR, Workload, quick_centres, whole_step
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch, batch_places
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard, sample_rows
from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.tiling import tiling
from oneflow_face.engines.torch.backbone.footprint import footprint
from oneflow_face.engines.torch.collectives import Collectives, join
from oneflow_face.engines.torch.device import Hardware, open_hardware
from oneflow_face.engines.torch.engine import TorchEngine
from oneflow_face.engines.torch.head.product import product
from oneflow_face.engines.torch.head.rounding import rounding_seed
from oneflow_face.engines.torch.step import build_head
from oneflow_face.models.spec import ModelSpec

_GPU_BURST = 5
_SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
_SECONDS_PER_SIDE = 0.15


class TorchWorkloads:
    """One rank's workloads. Any ranks of `settings` that were not started are simulated."""

    def __init__(self, settings: Settings, context: RankContext, shard: Shard) -> None:
        self._settings, self._context, self._shard = settings, context, shard
        self._hardware = open_hardware(settings, context.local_rank, context.local_size)
        self._phases = Phases(self._hardware.wait)
        self._collectives: Collectives = (
            join(context, self._hardware.device, self._phases)
            if settings.world_size == context.size
            else Collectives(size=settings.world_size)
        )
        self._baseline = Baseline(settings, shard, self._hardware, self._collectives)
        self._rows = shard.budget(settings.sample_rate) * settings.sub_centres
        # Three products: the logits, the embeddings' gradient and the centres' gradient.
        self._head_flops = 3 * 2 * self._rows * settings.global_batch * settings.embedding_size

    def whole_step(
        self, spec: ModelSpec, teacher: Teacher | None, batches: Callable[[], Iterator[Batch]]
    ) -> Workload:
        settings, shard = self._settings, self._shard
        engine = TorchEngine(
            settings=settings,
            spec=spec,
            shard=shard,
            hardware=self._hardware,
            collectives=self._collectives,
            phases=self._phases,
            group=self._context.group,
            teacher=teacher,
        )
        workload = whole_step(settings, engine, shard, batches(), self._context)
        backbone = None if teacher else footprint(spec)  # A teacher's arithmetic is not counted.
        flops = backbone.flops * settings.rank_batch + self._head_flops if backbone else None
        return self._with_references(
            workload, flops, lambda: self._baseline.whole_step(spec, batches())
        )

    def head(self, training_data: TrainingData) -> Workload:
        hardware, collectives = self._hardware, self._collectives
        workload = Workload(
            f"torch {torch.__version__}, {hardware}",
            self._head_step(training_data),
            hardware.wait,
            self._phases,
            open_floor=partial(
                _head_floor,
                hardware,
                rows=self._rows,
                batch=self._settings.global_batch,
                width=self._settings.embedding_size,
            ),
        )
        own_inputs = (
            (embeddings, hardware.upload(labels).chunk(collectives.size)[collectives.rank])
            for embeddings, labels in self._inputs(training_data)
        )
        baseline = partial(self._baseline.head_step, own_inputs)
        return self._with_references(workload, self._head_flops, baseline)

    def _head_step(self, training_data: TrainingData) -> Step:
        """Prepare the head's step. It samples its own rows, which in training the loader does."""
        settings, shard, phases = self._settings, self._shard, self._phases
        head = build_head(settings, shard, self._hardware, self._collectives)
        for first, block in quick_centres(settings, shard):
            head.classes(first, first + len(block))["centres"].copy_(torch.from_numpy(block))
        upload, inputs = self._hardware.upload, enumerate(self._inputs(training_data), 1)
        weights = upload(np.ones(settings.pass_batch, np.float32))
        lr, margin = (upload(np.array(value, np.float32)) for value in (LR, 1))

        def step() -> None:
            with phases("sampling"):
                number, (embeddings, labels) = next(inputs)
                rows, _ = sample_rows(shard, labels, settings.sample_rate, settings.seed, number)
            with phases("forward"):
                loss, _, _, saved = head.forward(
                    embeddings,
                    weights=weights,
                    labels=upload(labels),
                    rows=head.upload_rows(rows),
                    margin_share=margin,
                )
            with phases("update"):
                seed = upload(rounding_seed(settings.seed, number, shard))
                head.update(saved, lr=lr, finite=loss.isfinite(), seed=seed)

        return step

    def _inputs(self, training_data: TrainingData) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield this rank's embeddings, and every rank's labels."""
        settings = self._settings
        self._hardware.seed(settings.seed + self._collectives.rank)
        shape = settings.pass_batch, settings.embedding_size
        places, _ = batch_places(settings)
        for first in itertools.count(0, settings.global_batch):
            labels = training_data.labels(first + places.ravel())
            yield torch.randn(shape, device=self._hardware.device), labels

    def _with_references(
        self, workload: Workload, flops: int | None, open_baseline: Callable[[], Step]
    ) -> Workload:
        device, peak = self._hardware.device, partial(_peak_flops, self._hardware)
        workload = replace(workload, flops=flops, peak_flops=peak, open_baseline=open_baseline)
        if device.type != "cuda":
            return workload
        reserved = partial(torch.cuda.max_memory_reserved, device)
        return replace(workload, burst=_GPU_BURST, memory="GPU", peak_bytes=reserved)


def _peak_flops(hardware: Hardware) -> float:
    """Measure the best FLOP/s of some square matrix products, at the precision in use."""
    best = 0.0
    for side in _SIDES[hardware.device.type]:
        left, right = (_noise(hardware, side, side) for _ in range(2))
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < _SECONDS_PER_SIDE:
            hardware.wait()
            started = time.perf_counter()
            product(left, right.T)
            hardware.wait()
            times.append(time.perf_counter() - started)
        best = max(best, 2 * side**3 / min(times))
    return best


def _head_floor(hardware: Hardware, rows: int, batch: int, width: int) -> Step:
    """Repeat the head's three products on one tile, so that no centre is fetched or stored."""
    tile = tiling(rows, batch, width, hardware.device.type, hardware.dtype.itemsize).rows
    embeddings, centres = _noise(hardware, batch, width), _noise(hardware, tile, width)

    def step() -> None:
        for _ in range(math.ceil(rows / tile)):
            logits = product(embeddings, centres.T)
            product(logits, centres)
            product(logits.T, embeddings)

    return step


def _noise(hardware: Hardware, *shape: int) -> Tensor:
    return torch.rand(shape, device=hardware.device).sub_(0.5).to(hardware.dtype)
