"""One optimiser step, from a batch to updated weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import oneflow as flow

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.oneflow.backbone import Backbone
from oneflow_face.engines.oneflow.collectives import all_reduce, broadcast
from oneflow_face.engines.oneflow.gradients import GradientGraph, Gradients, Phase
from oneflow_face.engines.oneflow.head import Head
from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT, Layout, piece
from oneflow_face.engines.oneflow.loss_scaler import LossScaler
from oneflow_face.engines.oneflow.sgd import Sgd, UpdateControl
from oneflow_face.models.spec import ModelSpec


class Stepper:
    """`step` only queues the work. `settle` reads its outcome, at the latest in the next step."""

    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        shard: Shard,
        num_classes: int,
        device: str,
        half: bool,
    ) -> None:
        self._settings, self._spec, self._half = settings, spec, half
        self._layout = Layout(device)
        self.backbone = Backbone(settings, spec, self._layout)
        self.head = Head(settings, self._layout, shard, num_classes)
        self.scaler = LossScaler(half)
        self._sgd = Sgd(settings)
        self._compiled: dict[Phase, Callable[..., dict[str, Any]]] = {}
        self._pending: tuple[list[flow.Tensor], flow.Tensor, flow.Tensor, Phase] | None = None

    def step(self, batch: Batch, rates: Rates) -> None:
        phase = Phase(rates.backbone_frozen, rates.margin != 1)
        images = self._layout.join(batch.images, SPLIT)
        weights = self._layout.join(batch.weights, SPLIT)
        labels, mask = self.head.prepare(batch)
        self.backbone.draw_dropout(batch.step)
        self.settle()
        numbers = self._layout.join(np.array([self.scaler.scale, rates.margin], "f4"), BROADCAST)

        statistics = self.backbone.statistics()
        found = self._gradients(phase)(images, weights, labels, mask, numbers)
        skip = piece(found["skip"]) + self._ranks_with_overflowed_statistics()
        head_control = UpdateControl(piece(found["head_factor"]), skip)
        backbone_control = UpdateControl(piece(found["backbone_factor"]), skip)
        self.head.update(self._sgd, found["head"], rates.head_lr, head_control)
        self.backbone.update(self._sgd, found["backbone"], rates.lr, backbone_control)
        figures = [piece(found[name]) for name in ("loss", "grad_norm", "accuracy")]
        self._pending = figures, skip, statistics, phase

    def _ranks_with_overflowed_statistics(self) -> flow.Tensor:
        """Count the ranks whose BatchNorm statistics overflowed, which the loss need not show."""
        overflowed = 1 - flow.isfinite(self.backbone.statistics().sum()).long().reshape(1)
        return all_reduce(self._layout, overflowed)

    def settle(self) -> None:
        """Wait for the last step. If it was skipped, undo what its forward pass did."""
        if self._pending is None:
            return
        (figures, skip, statistics, phase), self._pending = self._pending, None
        loss, grad_norm, accuracy = (figure.numpy().item() for figure in figures)
        if skip.numpy().item():
            self.backbone.load_statistics(statistics)
            self.scaler.skipped(loss)
        else:
            self.scaler.applied(loss, grad_norm, accuracy)
            if not phase.frozen:
                self.backbone.count_batch()

    def broadcast_statistics(self) -> None:
        self.settle()
        self.backbone.load_statistics(broadcast(self._layout, self.backbone.statistics()))

    def close(self) -> None:
        self.settle()
        self._compiled.clear()

    def _gradients(self, phase: Phase) -> Callable[..., dict[str, Any]]:
        if phase not in self._compiled:
            self._compiled.clear()  # A graph keeps the memory of its activations.
            self.backbone.set_mode(phase.frozen)
            module = Gradients(self._settings, self._spec, self.backbone, self.head.window, phase)
            if self._settings.graph:
                module = GradientGraph(module, self._settings, self._half)
            self._compiled[phase] = module
        return self._compiled[phase]
