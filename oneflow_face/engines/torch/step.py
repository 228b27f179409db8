"""One training step of one rank: a data-parallel backbone and a class-sharded head.

    1. The backbone embeds this rank's images.
    2. The head takes the loss of the global batch, with four collectives (`head/head.py`).
    3. The backbone runs backward. Each bucket of its gradient is all-reduced as soon as it is full.
    4. The ranks all-reduce whether their results are finite, and with that their votes.
    5. If all are, each rank updates its copy of the backbone, and then its own shard of the head.

With several passes, 1 to 3 repeat, and only the last pass all-reduces. That, or a teacher, adds an
all-reduce of the images' total weight. A teacher's loss is all-reduced too, and `sync_bn` adds
collectives in every BatchNorm. Muon adds an all-reduce of the matrices' updates before 5.

Nothing here reads a value back from the device, and all that changes between steps comes in through
`Inputs`. The step can therefore be recorded once and replayed as CUDA graphs.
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
from oneflow_face.engines.torch.backbone.muon import MuonParameters, hidden_matrices
from oneflow_face.engines.torch.backbone.statistics import Statistics
from oneflow_face.engines.torch.backbone.sync_bn import synchronise
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import DTYPES, IN_PLACE, Hardware
from oneflow_face.engines.torch.distillation import Distillation
from oneflow_face.engines.torch.head.head import Forward, Head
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
    return Head(
        shard,
        settings.embedding_size,
        margin=Margin.from_settings(settings),
        optimiser=head_optimiser_for(settings),
        tiling=tiling_for(
            settings,
            shard,
            ranks=collectives.size,
            device=hardware.device.type,
            value_bytes=hardware.dtype.itemsize,
        ),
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
        self.settings, self.hardware = settings, hardware
        self.collectives, self.phases = collectives, phases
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
        self.flat = (
            MuonParameters(parameters, hidden_matrices(module), settings, hardware, collectives)
            if settings.optimizer == "muon"
            else FlatParameters(parameters, optimiser_for(settings), settings.clip_grad_norm)
        )
        self.buckets = Buckets(
            self.flat,
            collectives,
            threshold_mb=settings.nccl_fusion_threshold_mb,
            max_ops=settings.nccl_fusion_max_ops,
            wire=DTYPES[settings.allreduce_precision],
            reentrant=isinstance(module, OwnBackbone),
        )
        self.head = build_head(settings, shard, hardware, collectives)
        self.scaler = LossScaler(
            hardware.device, scaled=hardware.dtype == torch.float16, has_teacher=bool(teacher)
        )
        self.votes = torch.zeros((), device=hardware.device)
        """How many ranks voted in the latest step."""
        self.replay = Replay(collectives)
        self._buffer, self._tiles = InputBuffer(hardware), 0
        self._compiled_check = hardware.compile("optimiser", self._check_finite)
        self._compiled_update = hardware.compile("optimiser", self._update_backbone, **IN_PLACE)

    def __call__(self, batch: Batch, rates: Rates, vote: bool = False) -> None:
        self.hardware.seed(
            key(self.settings.seed, Purpose.DROPOUT, batch.step, self.collectives.rank)
        )
        inputs, frozen = self._upload(batch, rates, vote), rates.backbone_frozen
        work = partial(self._launch, inputs, frozen)
        if self.phases.timed:  # A replay has no phases.
            self.replay.release()
        self.replay.run(work, key=([each.shape for each in inputs], frozen))

    def _upload(self, batch: Batch, rates: Rates, vote: bool) -> Inputs:
        passes, rows = self.settings.passes, np.empty(0, np.int32)
        if batch.rows is not None:
            # A step with many positives can need one more tile. Later steps keep that tile, so
            # that the shapes settle.
            rows = self.head.tiled(batch.rows, at_least=self._tiles)
            self._tiles = len(rows)
        labels = batch.labels.reshape(self.collectives.size, passes, -1).swapaxes(0, 1)
        images = batch.images.reshape(passes, -1, *batch.images.shape[1:])
        targets = np.empty(0, np.float32)
        if self.distillation:
            with self.phases("backbone"):
                targets = self.distillation.host_targets(images)
        return self._buffer.fill(
            images=images,
            weights=batch.weights.reshape(passes, -1),
            labels=labels.reshape(passes, -1),
            rows=rows,
            lr=np.array(rates.lr, np.float32),
            head_lr=np.array(rates.head_lr, np.float32),
            margin=np.array(rates.margin, np.float32),
            rounding_seed=rounding_seed(self.settings.seed, batch.step, self.head.shard),
            vote=np.array(vote, np.float32),
            targets=targets,
        )

    def _launch(self, inputs: Inputs, frozen: bool) -> None:
        """Queue all the device's work for the step. With `frozen`, only the head learns."""
        old_statistics = self.statistics.keep()
        (loss, accuracy, gradient, saved), teacher_loss = self._forward_backward(inputs, frozen)
        losses = [loss] if teacher_loss is None else [loss, teacher_loss]
        with self.phases("backbone"):
            if not frozen:
                self.buckets.finish()
            new_statistics = self.statistics.copy()
            norm, flags = self._compiled_check(losses, gradient, new_statistics, inputs.vote)
            finite = self._compiled_update(
                counts=self.collectives.all_reduce(flags),
                losses=losses,
                accuracy=accuracy,
                norm=norm,
                lr=None if frozen else inputs.lr,
                shared=None if frozen else self.flat.shared_updates(norm, self.scaler.scale),
                kept_statistics=old_statistics,
                new_statistics=new_statistics,
            )
            self.statistics.load_kept()
        with self.phases("head"):
            self.head.update(saved, lr=inputs.head_lr, finite=finite, seed=inputs.rounding_seed)

    def _forward_backward(self, inputs: Inputs, frozen: bool) -> tuple[Forward, Tensor | None]:
        """Run every pass of the step. They all use the same sampled centres.

        Returns the head's outcome and any teacher's loss. The losses are equal on all ranks.
        """
        passes, distillation = self.settings.passes, self.distillation
        rows = inputs.rows if len(inputs.rows) else self.head.all_rows
        total = self._sum_over_ranks(inputs.weights) if passes > 1 or distillation else None
        forward = self.backbone.embed if frozen else self.backbone.train_forward
        results, distances = [], []
        for index in range(passes):
            images, weights = inputs.images[index], inputs.weights[index]
            with self.phases("backbone"):
                if distillation:  # It runs first, so that its activations are freed before ours.
                    on_host = len(inputs.targets)
                    targets = inputs.targets[index] if on_host else distillation.targets(images)
                embeddings = forward(images)
            with self.phases("head"):
                result = self.head.forward(
                    embeddings.detach(),
                    weights=weights,
                    labels=inputs.labels[index],
                    rows=rows,
                    margin_share=inputs.margin,
                    total_weight=total,
                )
                outputs, gradients = [embeddings], [result.gradient]
                if distillation and total is not None:
                    outputs.append(distillation.distance(embeddings, targets, weights, total))
                    gradients.append(distillation.weight)
                    distances.append(outputs[-1].detach())
            if not frozen:
                self._backward(outputs, gradients, last=index == passes - 1)
            results.append(result)
        teacher_loss = self._sum_over_ranks(torch.stack(distances)) if distances else None
        return Forward.joined(results), teacher_loss

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return self.collectives.all_reduce(values.sum())

    def _backward(self, outputs: list[Tensor], gradients: list[Tensor], last: bool) -> None:
        with self.phases("backbone"):
            # Computing a block again would count its batch twice in BatchNorm's statistics.
            counted = self.statistics.copy() if self.settings.activation_checkpointing else None
            scaled = [self.scaler.scaled(gradient) for gradient in gradients]
            self.buckets.backward(outputs, scaled, all_reduce=last)
            if counted is not None:
                self.statistics.load(counted)

    def _check_finite(
        self, losses: list[Tensor], gradient: Tensor, statistics: list[Tensor], vote: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the backbone's gradient norm, and this rank's flags: not finite, and its vote."""
        norm = self.flat.gradient_norm(self.scaler.scale)
        finite = [each.isfinite().all() for each in (*losses, gradient, norm, *statistics)]
        return norm, torch.stack([(~torch.stack(finite).all()).float(), vote])

    def _update_backbone(
        self,
        *,
        counts: Tensor,
        losses: list[Tensor],
        accuracy: Tensor,
        norm: Tensor,
        lr: Tensor | None,
        shared: Tensor | None,
        kept_statistics: list[Tensor],
        new_statistics: list[Tensor],
    ) -> Tensor:
        """If every rank's step is finite, update the weights and keep the new statistics."""
        finite = counts[0] == 0
        self.votes.copy_(counts[1])
        for old, new in zip(kept_statistics, new_statistics, strict=True):
            old.copy_(torch.where(finite, new, old))
        if lr is not None:
            self.flat.step(lr, norm, self.scaler.scale, finite, shared)
        self.scaler.record(losses, finite, grad_norm=norm, accuracy=accuracy)
        return finite
