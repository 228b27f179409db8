"""One training step. Nothing in it reads a value back from the device.

Its device work is compiled regions and collectives, with a few operators between them. All that
changes comes in through `Inputs`, so that work can be recorded once and replayed.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Rates, Teacher
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.tiling import tiling_for
from oneflow_face.engines.torch.backbone.backbone import Backbone
from oneflow_face.engines.torch.backbone.buckets import Buckets
from oneflow_face.engines.torch.backbone.flat import FlatParameters
from oneflow_face.engines.torch.backbone.statistics import Statistics
from oneflow_face.engines.torch.backbone.sync_bn import synchronise
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import DTYPES, IN_PLACE, Hardware
from oneflow_face.engines.torch.distillation import Distillation
from oneflow_face.engines.torch.head.head import Head, Pending
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.rounding import rounding_seed
from oneflow_face.engines.torch.inputs import InputBuffer, Inputs
from oneflow_face.engines.torch.loss_scaler import LossScaler
from oneflow_face.engines.torch.optimisers import head_optimiser_for, optimiser_for
from oneflow_face.engines.torch.replay import Replay
from oneflow_face.models.build import initial_weights
from oneflow_face.models.own import OwnBackbone
from oneflow_face.models.spec import ModelSpec
from oneflow_face.seeds import Purpose, key


def build_head(
    settings: Settings, shard: Shard, hardware: Hardware, collectives: Collectives
) -> Head:
    sizes = collectives.size, hardware.device.type, hardware.dtype.itemsize
    return Head(
        shard,
        settings.embedding_size,
        margin=Margin.from_settings(settings),
        optimiser=head_optimiser_for(settings),
        tiling=tiling_for(settings, shard, *sizes),
        hardware=hardware,
        collectives=collectives,
        split=settings.model_parallel,
        storage=DTYPES[settings.head_storage],
        adaface_h=settings.adaface_h,
    )


class Step:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        shard: Shard,
        hardware: Hardware,
        collectives: Collectives,
        phases: Phases,
        teacher: Teacher | None = None,
    ) -> None:
        if settings.teacher and not teacher:
            raise ValueError("the settings name a teacher, and the engine was given none")
        self.settings, self.hardware, self.collectives, self.phases = (
            settings,
            hardware,
            collectives,
            phases,
        )
        self.backbone = Backbone(
            spec,
            hardware,
            freeze_bn=settings.freeze_bn,
            checkpointing=settings.activation_checkpointing,
        )
        module = self.backbone.module
        if settings.starts_batch_norm_on_one_image and isinstance(module, OwnBackbone):
            module.check_single_image(spec)
        self.backbone.load_weights(initial_weights(module, spec, settings.seed))
        self.statistics = Statistics(module)
        if settings.sync_bn and collectives.size > 1:
            synchronise(module, collectives)
        self.distillation = Distillation(teacher, settings, hardware) if teacher else None
        parameters = dict(module.named_parameters())
        if self.distillation:
            parameters |= self.distillation.parameters
        self.flat = FlatParameters(parameters, optimiser_for(settings), settings.clip_grad_norm)
        self.buckets = Buckets(
            self.flat,
            collectives,
            settings.nccl_fusion_threshold_mb,
            settings.nccl_fusion_max_ops,
            DTYPES[settings.allreduce_precision],
            reentrant=isinstance(module, OwnBackbone),
        )
        self.head = build_head(settings, shard, hardware, collectives)
        self.scaler = LossScaler(hardware.device, hardware.dtype == torch.float16, bool(teacher))
        self.replay = Replay(collectives)
        self._buffer, self._tiles = InputBuffer(hardware), 0
        self._assess = hardware.compile("optimiser", self._assessed)
        self._commit = hardware.compile("optimiser", self._committed, **IN_PLACE)

    def __call__(self, batch: Batch, rates: Rates) -> None:
        self.hardware.seed(
            key(self.settings.seed, Purpose.DROPOUT, batch.step, self.collectives.rank)
        )
        inputs, frozen = self._upload(batch, rates), rates.backbone_frozen
        work = partial(self._launch, inputs, frozen)
        if self.phases.timed:  # A replay has no phases.
            self.replay.release()
        self.replay.run(work, ([each.shape for each in inputs], frozen))

    def _upload(self, batch: Batch, rates: Rates) -> Inputs:
        passes, rows = self.settings.gradient_acc, np.empty(0, np.int32)
        if batch.rows is not None:
            # Many positives can need one more tile. It then stays, so that shapes settle.
            rows = self.head.tiled(batch.rows, at_least=self._tiles)
            self._tiles = len(rows)
        labels = batch.labels.reshape(self.collectives.size, passes, -1).swapaxes(0, 1)
        images = batch.images.reshape(passes, -1, *batch.images.shape[1:])
        targets = np.empty(0, np.float32)
        if self.distillation:
            with self.phases("backbone"):
                targets = self.distillation.host_targets(images)
        return self._buffer.fill(
            images,
            batch.weights.reshape(passes, -1),
            labels.reshape(passes, -1),
            rows,
            *(np.array(value, np.float32) for value in (rates.lr, rates.head_lr, rates.margin)),
            rounding_seed(self.settings.seed, batch.step, self.head.shard),
            targets,
        )

    def _launch(self, inputs: Inputs, frozen: bool) -> None:
        before = self.statistics.keep()
        losses, gradient, pending = self._gradients(inputs, frozen)
        with self.phases("backbone"):
            if not frozen:
                self.buckets.finish()
            now = self.statistics.copy()
            norm, finite = self._assess(losses, gradient, now)
            votes, lr = self.collectives.all_gather(finite), None if frozen else inputs.lr
            finite = self._commit(votes, losses, norm, lr, before, now)
            self.statistics.load_kept()
        with self.phases("head"):
            self.head.update(pending, inputs.head_lr, finite, inputs.rounding_seed)

    def _gradients(self, inputs: Inputs, frozen: bool) -> tuple[list[Tensor], Tensor, Pending]:
        """Every forward and backward pass of a step. They share one draw of rows.

        The losses are the head's and then any teacher's, and are equal on all ranks.
        """
        passes, distillation = self.settings.gradient_acc, self.distillation
        rows = inputs.rows if len(inputs.rows) else self.head.all_rows
        total = self._over_ranks(inputs.weights) if passes > 1 or distillation else None
        forward = self.backbone.embed if frozen else self.backbone.train_forward
        results, distances = [], []
        for index in range(passes):
            images, weights = inputs.images[index], inputs.weights[index]
            with self.phases("backbone"):
                if distillation:  # First, so that its activations are gone before ours pile up.
                    on_host = len(inputs.targets)
                    targets = inputs.targets[index] if on_host else distillation.targets(images)
                embeddings = forward(images)
            with self.phases("head"):
                samples = embeddings.detach(), weights, inputs.labels[index]
                loss, gradient, pending = self.head.forward(*samples, rows, inputs.margin, total)
                outputs, gradients = [embeddings], [gradient]
                if distillation and total is not None:
                    outputs.append(distillation.distance(embeddings, targets, weights, total))
                    gradients.append(distillation.weight)
                    distances.append(outputs[-1].detach())
            if not frozen:
                self._backward(outputs, gradients, last=index == passes - 1)
            results.append((loss, gradient, pending))
        if passes > 1:
            losses, of_passes, pendings = zip(*results, strict=True)
            loss, gradient = torch.stack(losses).sum(), torch.cat(of_passes)
            pending = Pending.joined(pendings)
        teacher_loss = [self._over_ranks(torch.stack(distances))] if distances else []
        return [loss, *teacher_loss], gradient, pending

    def _over_ranks(self, values: Tensor) -> Tensor:
        return self.collectives.all_gather_stacked(values.sum()).sum()

    def _backward(self, outputs: list[Tensor], gradients: list[Tensor], last: bool) -> None:
        with self.phases("backbone"):
            # Computing a block again would count its batch twice in BatchNorm's statistics.
            counted = self.statistics.copy() if self.settings.activation_checkpointing else None
            self.buckets.backward(outputs, list(map(self.scaler.scaled, gradients)), reduce=last)
            if counted is not None:
                self.statistics.load(counted)

    def _assessed(
        self, losses: list[Tensor], gradient: Tensor, now: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The norm of the backbone's gradient, and (1,) whether this rank's step is finite."""
        norm = self.flat.gradient_norm(self.scaler.scale)
        finite = torch.stack([each.isfinite().all() for each in (*losses, gradient, norm, *now)])
        return norm, finite.all().float()[None]

    def _committed(
        self,
        votes: Tensor,
        losses: list[Tensor],
        norm: Tensor,
        lr: Tensor | None,
        kept: list[Tensor],
        now: list[Tensor],
    ) -> Tensor:
        """If every rank's step is finite, update the weights and keep the new statistics."""
        finite = votes.all()
        for old, new in zip(kept, now, strict=True):
            old.copy_(torch.where(finite, new, old))
        if lr is not None:
            self.flat.step(lr, norm, self.scaler.scale, finite)
        self.scaler.record(losses, finite)
        return finite
