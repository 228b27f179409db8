"""The baseline: a step as arcface_torch takes it.

It is eager and NCHW, in fp32 (on CUDA the backbone is in fp16, with loss scaling, and its gradients
travel in fp16). The head goes through autograd, so every centre gets a gradient and an optimiser
step, sampled or not. arcface_torch has no Muon, so AdamW stands in for it.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.functional import linear, normalize
from torch.nn.parallel import DistributedDataParallel

from oneflow_face.bench.timing import Step
from oneflow_face.bench.workload import LR, quick_centres
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.margin import COSINE_LIMIT, Margin
from oneflow_face.models.build import build_backbone, initial_weights
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec

_CLIP = 5.0


class BaselineHead(nn.Module):
    """A shard of a Partial FC head. The ranks' losses add up to the global batch's mean."""

    def __init__(self, settings: Settings, shard: Shard, collectives: Collectives) -> None:
        super().__init__()
        self._shard, self._collectives = shard, collectives
        self._margin, self._sample_rate = Margin.from_settings(settings), settings.sample_rate
        centres = torch.empty(len(shard), settings.embedding_size)
        for first, block in quick_centres(settings, shard):
            centres[first - shard.start :][: len(block)] = torch.from_numpy(block)
        self.centres = nn.Parameter(centres)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        collectives, margin = self._collectives, self._margin
        embeddings = collectives.all_gather_with_gradient(embeddings).flatten(0, 1)
        labels = collectives.all_gather_stacked(labels).flatten() - self._shard.start
        here = torch.where((labels >= 0) & (labels < len(self._shard)))[0]
        centres, targets = self._sample(labels[here])
        if margin.normalise:
            logits = linear(normalize(embeddings), normalize(centres)).clamp(-1, 1)
            angle = logits[here, targets].clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()
            target = (margin.m1 * angle + margin.m2).cos() - margin.m3
            logits[here, targets] = target
            logits, target = margin.s * logits, margin.s * target
        else:
            logits = linear(embeddings, centres)
            target = logits[here, targets]
        log_sum_exp = collectives.all_gather_with_gradient(logits.logsumexp(1)).logsumexp(0)
        return (log_sum_exp[here] - target).sum() / len(labels)

    def _sample(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self._sample_rate == 1:
            return self.centres, targets
        priority = torch.rand(len(self._shard), device=targets.device)
        priority[targets] = 2
        count = max(self._shard.budget(self._sample_rate), len(targets.unique()))
        rows = priority.topk(count).indices.sort().values
        return self.centres[rows], torch.searchsorted(rows, targets)


@dataclass(frozen=True)
class Baseline:
    settings: Settings
    shard: Shard
    hardware: Hardware
    collectives: Collectives

    def head_step(self, inputs: Iterator[tuple[Tensor, Tensor]]) -> Step:
        """Return a function that steps the head on this rank's next embeddings and labels."""
        head = self._head()
        optimiser = self._optimiser(head)

        def step() -> None:
            embeddings, labels = next(inputs)
            head(embeddings.detach().requires_grad_(), labels).backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    def whole_step(self, spec: ModelSpec, batches: Iterator[Batch]) -> Step:
        settings, hardware, collectives = self.settings, self.hardware, self.collectives
        backbone = self._backbone(spec)
        head = self._head()
        optimiser = self._optimiser(backbone, head)
        cuda = hardware.device.type == "cuda"
        scaler = torch.amp.GradScaler("cuda", enabled=cuda)

        def step() -> None:
            batch = next(batches)
            images = hardware.upload(batch.images).permute(0, 3, 1, 2).contiguous()
            labels = hardware.upload(batch.labels).chunk(collectives.size)[collectives.rank]
            with torch.autocast(hardware.device.type, torch.float16, enabled=cuda):
                embeddings = backbone((images - INPUT_MEAN) / spec.input_std)
            if settings.model_parallel:
                # DDP takes the mean over ranks of what is a sum here.
                embeddings.register_hook(lambda gradient: gradient * collectives.size)
            scaler.scale(head(embeddings.float(), labels)).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(backbone.parameters(), settings.clip_grad_norm or _CLIP)
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()

        return step

    def _backbone(self, spec: ModelSpec) -> nn.Module:
        backbone = build_backbone(spec)
        weights = initial_weights(backbone, spec, self.settings.seed)
        backbone.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        for module in backbone.modules():
            if self.settings.freeze_bn and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self._replicated(
            backbone.to(self.hardware.device), sends_fp16=self.hardware.device.type == "cuda"
        )

    def _head(self) -> nn.Module:
        split = self.settings.model_parallel
        head = BaselineHead(self.settings, self.shard, self.collectives if split else Collectives())
        head = head.to(self.hardware.device)
        return head if split else self._replicated(head)

    def _replicated(self, module: nn.Module, *, sends_fp16: bool = False) -> nn.Module:
        if self.collectives.size == 1:
            return module
        cap = max(round(self.settings.nccl_fusion_threshold_mb), 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.13 renames broadcast_buffers.
            replica = DistributedDataParallel(module, broadcast_buffers=False, bucket_cap_mb=cap)
        if sends_fp16:
            replica.register_comm_hook(None, fp16_compress_hook)
        return replica

    def _optimiser(self, *modules: nn.Module) -> torch.optim.Optimizer:
        parameters = [parameter for module in modules for parameter in module.parameters()]
        decay = self.settings.weight_decay
        if self.settings.optimizer != "sgd":
            return torch.optim.AdamW(parameters, LR, weight_decay=decay)
        return torch.optim.SGD(parameters, LR, self.settings.momentum, weight_decay=decay)
