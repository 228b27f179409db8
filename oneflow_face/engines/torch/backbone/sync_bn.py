"""BatchNorm over every rank's images. torch's own SyncBatchNorm runs on GPUs only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oneflow_face.engines.torch.collectives import Collectives

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


def synchronise(backbone: nn.Module, collectives: Collectives) -> None:
    all_gather = torch.compiler.disable(collectives.all_gather_with_gradient)
    for module in backbone.modules():
        if isinstance(module, BatchNorm):
            module.forward = partial(_forward, module, all_gather)  # type: ignore[method-assign]


def _forward(norm: BatchNorm, all_gather: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    wide, shape = x.float(), (1, -1, *[1] * (x.dim() - 2))
    own = torch.var_mean(wide, (0, *range(2, x.dim())), correction=0)
    variances, means = all_gather(torch.stack(own)).unbind(1)
    # Every rank has as many values, so the variance is the mean within plus that between.
    mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    _track(norm, mean.detach(), variance.detach(), x.numel() // len(mean) * len(means))
    normalised = (wide - mean.view(shape)) * (variance + norm.eps).rsqrt().view(shape)
    if norm.affine:
        normalised = normalised * norm.weight.view(shape) + norm.bias.view(shape)
    return normalised.to(x.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    if norm.track_running_stats:
        norm.num_batches_tracked += 1
        weight = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean, weight)
        norm.running_var.lerp_(variance * count / (count - 1), weight)
