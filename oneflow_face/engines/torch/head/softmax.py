"""The head's maths between its tiles and its collectives. Each function is one compiled region.

B is the global batch and D the width. What ranks exchange is one row for each image:
its unit embedding, the embedding's norm and the image's weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.quality import Quality
from oneflow_face.engines.torch.head.tiles import Slopes, Sums, directions, undo_directions

_FP16_ROOM = 2.0**15
_NO_LOGIT = -1e30  # Finite, so that a tile with nothing in it gives exp(-inf) and not exp(nan).


class Targets(NamedTuple):
    """Each label's nearest centre. A label of another shard has the spare class's: all zeros."""

    rows: Tensor
    """(B,) int32, and negative in another shard."""
    unit: Tensor
    """(B, D)."""
    cosine: Tensor
    """(B,)."""


def pack(embeddings: Tensor, weights: Tensor, margin: Margin) -> Tensor:
    unit, inv_norm = directions(embeddings.float(), margin)
    return torch.cat([unit, 1 / inv_norm, weights[:, None]], 1)


def begin(
    batch: Tensor, labels: Tensor, centres: Tensor, shard: Shard, margin: Margin, dtype: torch.dtype
) -> tuple[Tensor, Targets, Sums]:
    """The embeddings as the tiles multiply them, the targets, and sums over no tiles."""
    unit, each = batch[:, :-2], margin.sub_centres
    here = (labels >= shard.start) & (labels < shard.stop)
    rows = torch.where(here, labels - shard.start, -1) * each
    if each > 1:
        choices = centres[rows[:, None] + torch.arange(each, device=rows.device)]
        choices, _ = directions(choices.float().flatten(0, 1), margin)
        rows = rows + (choices.unflatten(0, (-1, each)) * unit[:, None]).sum(2).argmax(1)
    centre, _ = directions(centres[rows].float(), margin)
    count = len(unit)
    sums = Sums(
        unit.new_full([count], _NO_LOGIT), unit.new_zeros(count), unit.new_zeros(unit.shape)
    )
    return unit.to(dtype).contiguous(), Targets(rows.int(), centre, (unit * centre).sum(1)), sums


def combine(
    shards: Tensor,
    batch: Tensor,
    sums: Sums,
    target_unit: Tensor,
    margin_share: Tensor,
    total_weight: Tensor | None,
    margin: Margin,
    quality: Quality,
) -> tuple[Tensor, Slopes, Tensor, Tensor, Tensor | None]:
    """The loss, its slopes, their scale, this shard's part of the unit embeddings' gradient, and
    the norms' whole gradient if the margin gives them one.

    `shards` (2 * shards, B) has each shard's logsumexp of the other classes, then its cosine of the
    target. At that scale, no sum of slopes times embeddings over the batch can overflow fp16.
    """
    unit, norms, weights = batch[:, :-2], batch[:, -2], batch[:, -1]
    weights = weights / (weights.sum() if total_weight is None else total_weight).clamp_min(1)
    log_others, cosine = shards[0::2].logsumexp(0), shards[1::2].sum(0)
    value, backward = margin.linearised(cosine, norms, quality.of(norms), margin_share)
    log_total = torch.logaddexp(log_others, margin.s * value)
    loss = (weights * (log_total - margin.s * value)).sum()

    others = margin.s * weights
    at_target, at_norm = backward(-others * (log_others - log_total).exp())
    slopes = Slopes(log_total, others, at_target)
    largest = unit.abs().amax(1).clamp_min(1)
    bound = (torch.maximum(slopes.others, slopes.target.abs()) * largest).sum()
    gradient = sums.grad_acc * (others * (sums.max_logit - log_total).exp())[:, None]
    gradient = gradient + slopes.target[:, None] * target_unit
    return loss, slopes, _FP16_ROOM / bound.clamp_min(1), gradient, at_norm


def unpack_gradient(
    at_unit: Tensor, at_norm: Tensor | None, embeddings: Tensor, margin: Margin
) -> Tensor:
    """From the gradient of what `pack` sent to that of the embeddings."""
    unit, inv_norm = directions(embeddings.float(), margin)
    gradient = undo_directions(at_unit, unit, inv_norm, margin)
    return gradient if at_norm is None else gradient + at_norm[:, None] * unit
