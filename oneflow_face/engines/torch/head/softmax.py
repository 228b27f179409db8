"""The head's maths between its tiles and its collectives. Each function is one compiled region.

`head.py` has the formulas. B is the global batch and D the embedding's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.quality import Quality
from oneflow_face.engines.torch.head.tiles import LogitGrads, OnlineSoftmax, Samples, normalise

_FP16_ROOM = 2.0**15
_NO_LOGIT = -1e30  # It is finite, so that an empty tile gives exp(-inf) and not exp(nan).


class Targets(NamedTuple):
    """Each label's nearest centre, in fp32. Both are zero for a label of another shard."""

    unit_centre: Tensor
    """(B, D)."""
    cosine: Tensor
    """(B,)."""


class Combined(NamedTuple):
    """The softmax over all shards."""

    loss: Tensor
    accuracy: Tensor
    """The share of the images whose target is their nearest centre, before any margin."""
    logit_grads: LogitGrads
    grad_scale: Tensor
    """The largest scale at which no centre's gradient can overflow fp16."""
    unit_grad: Tensor
    """(B, D) this shard's term of the unit embeddings' gradient."""
    norm_grad: Tensor | None
    """(B,) the whole gradient of the embeddings' norms, if the margin depends on them."""


def pack(embeddings: Tensor, weights: Tensor, margin: Margin) -> Tensor:
    """Make the rows that the ranks all-gather: an image's unit embedding, norm and weight."""
    unit, inv_norm = normalise(embeddings.float(), margin)
    return torch.cat([unit, 1 / inv_norm, weights[:, None]], 1)


def begin(
    packed: Tensor,
    labels: Tensor,
    centres: Tensor,
    shard: Shard,
    margin: Margin,
    dtype: torch.dtype,
) -> tuple[Samples, Targets, OnlineSoftmax]:
    """Find the targets that this shard holds, and start an empty online softmax."""
    unit, each = packed[:, :-2], margin.sub_centres
    here = (labels >= shard.start) & (labels < shard.stop)
    rows = torch.where(here, labels - shard.start, -1) * each  # -1 is the spare class of zeros.
    if each > 1:
        choices = centres[rows[:, None] + torch.arange(each, device=rows.device)]
        choices, _ = normalise(choices.float().flatten(0, 1), margin)
        rows = rows + (choices.unflatten(0, (-1, each)) * unit[:, None]).sum(2).argmax(1)
    centre, _ = normalise(centres[rows].float(), margin)
    sums = OnlineSoftmax(
        max_logit=unit.new_full([len(unit)], _NO_LOGIT),
        sum_exp=unit.new_zeros(len(unit)),
        weighted_centres=unit.new_zeros(unit.shape),
    )
    samples = Samples(embeddings=unit.to(dtype).contiguous(), target_rows=rows.int())
    return samples, Targets(unit_centre=centre, cosine=(unit * centre).sum(1)), sums


def summands(sums: OnlineSoftmax, targets: Targets, max_logit: Tensor) -> Tensor:
    """Return (2, B): this shard's exponentials relative to `max_logit`, and its target cosines."""
    return torch.stack([sums.sum_exp * (sums.max_logit - max_logit).exp(), targets.cosine])


def combine(
    totals: Tensor,
    *,
    max_logit: Tensor,
    packed: Tensor,
    sums: OnlineSoftmax,
    targets: Targets,
    margin: Margin,
    margin_share: Tensor,
    quality: Quality,
    total_weight: Tensor | None,
) -> Combined:
    """Apply the margin, and compute the loss and its gradients.

    `totals` is the sum of all the shards' `summands`, and `max_logit` the largest of their logits.
    Neither counts the target's logit.
    """
    unit, norms, weights = packed[:, :-2], packed[:, -2], packed[:, -1]
    weights = weights / (weights.sum() if total_weight is None else total_weight).clamp_min(1)
    log_others, cosine = max_logit + totals[0].log(), totals[1]
    with_margin, backward = margin.vjp(cosine, norms, quality.of(norms), margin_share)
    log_total = torch.logaddexp(log_others, margin.s * with_margin)
    loss = (weights * (log_total - margin.s * with_margin)).sum()

    others = margin.s * weights
    target_grad, norm_grad = backward(-others * (log_others - log_total).exp())
    largest = unit.abs().amax(1).clamp_min(1)
    bound = (torch.maximum(others, target_grad.abs()) * largest).sum()
    unit_grad = sums.weighted_centres * (others * (sums.max_logit - log_total).exp())[:, None]
    return Combined(
        loss=loss,
        accuracy=(weights * (margin.s * cosine > max_logit)).sum(),
        logit_grads=LogitGrads(log_total=log_total, others=others, target=target_grad),
        grad_scale=_FP16_ROOM / bound.clamp_min(1),
        unit_grad=unit_grad + target_grad[:, None] * targets.unit_centre,
        norm_grad=norm_grad,
    )


def pack_backward(
    unit_grad: Tensor, norm_grad: Tensor | None, embeddings: Tensor, margin: Margin
) -> Tensor:
    """Turn the gradients of the unit embeddings and their norms into that of the embeddings."""
    unit, inv_norm = normalise(embeddings.float(), margin)
    if margin.normalise:
        unit_grad = (unit_grad - unit * (unit * unit_grad).sum(1, keepdim=True)) * inv_norm
    return unit_grad if norm_grad is None else unit_grad + norm_grad[:, None] * unit
