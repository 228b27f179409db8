"""The torch engine's whole step and its head alone, each with its yardsticks."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from oneflow_face.bench.subject import Step, Workload, quick_centres
from oneflow_face.bench.torch import baseline, products
from oneflow_face.bench.whole_step import LR, whole_step
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.batch import Batch
from oneflow_face.data.loader.shard import Shard, sample_rows
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.backbone.footprint import footprint
from oneflow_face.engines.torch.collectives import Collectives, join
from oneflow_face.engines.torch.device import open_hardware
from oneflow_face.engines.torch.engine import TorchEngine
from oneflow_face.engines.torch.head.rounding import rounding_seed
from oneflow_face.engines.torch.step import build_head
from oneflow_face.models.spec import ModelSpec
from oneflow_face.ranks.context import RankContext

_GPU_BURST = 5


class Rig:
    """One rank's device and peers. Ranks of `settings` that were not started are simulated."""

    def __init__(self, settings: Settings, context: RankContext, shard: Shard) -> None:
        self._settings, self._context, self._shard = settings, context, shard
        self._hardware = open_hardware(settings, context.local_rank, context.local_size)
        self._phases = Phases(self._hardware.wait)
        self._collectives: Collectives = (
            join(context, self._hardware.device, self._phases)
            if settings.world_size == context.size
            else Collectives(size=settings.world_size)
        )
        rows = shard.budget(settings.sample_rate) * settings.sub_centres
        self._head_shape = rows, settings.global_batch, settings.embedding_size

    def whole_step(self, spec: ModelSpec, batches: Callable[[], Iterator[Batch]]) -> Workload:
        settings, shard = self._settings, self._shard
        parts = settings, spec, shard, self._hardware, self._collectives
        engine = TorchEngine(*parts, self._phases, self._context.group)
        subject = whole_step(settings, engine, shard, batches(), self._context)
        backbone, head = footprint(spec), products.head_flops(*self._head_shape)
        flops = backbone.flops * settings.rank_batch + head if backbone else None
        return self._equipped(subject, flops, lambda: baseline.whole_step(*parts, batches()))

    def head(self, training_data: TrainingData) -> Workload:
        hardware, floor = self._hardware, partial(products.head_floor, self._hardware)
        subject = Workload(
            f"torch {torch.__version__}, {hardware}",
            self._head_step(training_data),
            hardware.wait,
            self._phases,
            open_floor=lambda: floor(*self._head_shape),
        )
        parts = (
            self._settings,
            self._shard,
            hardware,
            self._collectives,
            self._own_inputs(training_data),
        )
        flops = products.head_flops(*self._head_shape)
        return self._equipped(subject, flops, lambda: baseline.head_step(*parts))

    def _head_step(self, training_data: TrainingData) -> Step:
        """Rows are drawn inside the step, though in training the loader does that beside it."""
        settings, shard, phases = self._settings, self._shard, self._phases
        head = build_head(settings, shard, self._hardware, self._collectives)
        for first, block in quick_centres(settings, shard):
            head.classes(first, first + len(block))["centres"].copy_(torch.from_numpy(block))
        upload, inputs = self._hardware.upload, enumerate(self._inputs(training_data), 1)
        weights = upload(np.ones(settings.batch_size, np.float32))
        lr, margin = (upload(np.array(value, np.float32)) for value in (LR, 1))

        def step() -> None:
            with phases("sampling"):
                number, (embeddings, labels) = next(inputs)
                rows, _ = sample_rows(shard, labels, settings.sample_rate, settings.seed, number)
            with phases("forward"):
                samples = embeddings, weights, upload(labels), head.upload_rows(rows)
                loss, _, pending = head.forward(*samples, margin)
            with phases("update"):
                seed = upload(rounding_seed(settings.seed, number, shard))
                head.update(pending, lr, loss.isfinite(), seed)

        return step

    def _inputs(self, training_data: TrainingData) -> Iterator[tuple[Tensor, np.ndarray]]:
        """This rank's embeddings, and every rank's labels."""
        settings = self._settings
        self._hardware.seed(settings.seed + self._collectives.rank)
        shape = settings.batch_size, settings.embedding_size
        for first in itertools.count(0, settings.global_batch):
            labels = training_data.labels(np.arange(first, first + settings.global_batch))
            yield torch.randn(shape, device=self._hardware.device), labels

    def _own_inputs(self, training_data: TrainingData) -> Iterator[tuple[Tensor, Tensor]]:
        for embeddings, labels in self._inputs(training_data):
            yield (
                embeddings,
                self._hardware.upload(labels).chunk(self._collectives.size)[self._collectives.rank],
            )

    def _equipped(
        self, subject: Workload, flops: int | None, usual: Callable[[], Step]
    ) -> Workload:
        device, peak = self._hardware.device, partial(products.peak_flops, self._hardware)
        subject = replace(subject, flops=flops, peak_flops=peak, open_baseline=usual)
        if device.type != "cuda":
            return subject
        reserved = partial(torch.cuda.max_memory_reserved, device)
        return replace(subject, burst=_GPU_BURST, memory="GPU", peak_bytes=reserved)
