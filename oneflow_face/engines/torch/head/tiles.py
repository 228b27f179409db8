"""The maths of one tile of the head. One source is compiled for CPU and CUDA alike.

B is the global batch, T the rows of a tile and D the width. `rows` (T,) index `centres`, and are
padded with the spare last class. `targets` (B,) is the row of each label's nearest centre, or
negative in another shard. A target's logit is computed outside the tiles, in fp32. Both are int32,
which CPUs compare several times faster, and `rows` are widened to index, as row * D can pass 2^31.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.product import product
from oneflow_face.engines.torch.head.rounding import noise, round_to_bf16
from oneflow_face.engines.torch.optimisers import Optimiser, State


class Sums(NamedTuple):
    """A softmax over the tiles so far, kept relative to its running maximum."""

    max_logit: Tensor
    """(B,) the largest logit."""
    sum_exp: Tensor
    """(B,) the sum of exp(logit - max_logit)."""
    grad_acc: Tensor
    """(B, D) the sum of exp(logit - max_logit) * direction of the centre."""


class Slopes(NamedTuple):
    """What turns a tile's exponentials into d loss / d cosine."""

    log_total: Tensor
    """(B,) the log of the softmax's denominator."""
    others: Tensor
    """(B,) the factor on another class's probability."""
    target: Tensor
    """(B,) the slope at the target."""


def directions(vectors: Tensor, margin: Margin) -> tuple[Tensor, Tensor]:
    """Unit vectors, and the factors that made them."""
    if not margin.normalise:
        return vectors, torch.ones_like(vectors[:, :1])
    inv_norm = vectors.square().sum(1, keepdim=True).clamp_min(1e-10).rsqrt()
    return vectors * inv_norm, inv_norm


def undo_directions(gradient: Tensor, unit: Tensor, inv_norm: Tensor, margin: Margin) -> Tensor:
    """From the gradient of unit vectors to that of the vectors they came from."""
    if not margin.normalise:
        return gradient
    return (gradient - unit * (unit * gradient).sum(1, keepdim=True)) * inv_norm


def _logits(
    embeddings: Tensor, targets: Tensor, centres: Tensor, rows: Tensor, margin: Margin
) -> tuple[Tensor, Tensor, Tensor]:
    unit, inv_norm = directions(centres[rows.long()].float(), margin)
    unit = unit.to(embeddings.dtype)
    cosines, each = product(embeddings, unit, transposed=True).float(), margin.sub_centres
    left_out = (rows == targets[:, None]) | (rows >= len(centres) - each)
    if each > 1:
        left_out |= rows // each == targets[:, None] // each
        nearest = cosines.unflatten(1, (-1, each)).argmax(2, keepdim=True)
        left_out |= (nearest != torch.arange(each, device=rows.device)).flatten(1)
    if margin.filter_above:
        left_out |= cosines > margin.filter_above
    return (margin.s * cosines).masked_fill(left_out, -torch.inf), unit, inv_norm


def accumulate(
    sums: Sums, embeddings: Tensor, targets: Tensor, centres: Tensor, rows: Tensor, margin: Margin
) -> tuple[Sums, Tensor, Tensor]:
    """Pass one: add a tile to the sums.

    Also returns its exp(logit - new max_logit), (B, T), and its centres' `inv_norm`, (T, 1).
    """
    logits, unit, inv_norm = _logits(embeddings, targets, centres, rows, margin)
    max_logit = torch.maximum(sums.max_logit, logits.amax(1))
    exact = (logits - max_logit[:, None]).exp()
    rounded = exact.to(unit.dtype)
    rescale = (sums.max_logit - max_logit).exp()
    grad_acc = sums.grad_acc * rescale[:, None] + product(rounded, unit).float()
    return Sums(max_logit, sums.sum_exp * rescale + exact.sum(1), grad_acc), rounded, inv_norm


def exponentials(
    max_logit: Tensor,
    embeddings: Tensor,
    targets: Tensor,
    centres: Tensor,
    rows: Tensor,
    margin: Margin,
) -> Tensor:
    """What `accumulate` returned for a tile, again, where there was no room to keep it."""
    logits, _, _ = _logits(embeddings, targets, centres, rows, margin)
    return (logits - max_logit[:, None]).exp().to(embeddings.dtype)


def update(
    stored: State,
    aliases: State,
    frozen: Tensor,
    rows: Tensor,
    kept: Tensor,
    inv_norm: Tensor,
    max_logit: Tensor,
    embeddings: Tensor,
    targets: Tensor,
    slopes: Slopes,
    grad_scale: Tensor,
    unscale: Tensor,
    lr: Tensor,
    finite: Tensor,
    seed: Tensor,
    margin: Margin,
    optimiser: Optimiser,
) -> None:
    """Pass two: make the tile's gradient, and step its rows in place if the step is finite.

    `grad_scale` scales slopes up for the matrix product, so that small ones survive in fp16.
    `unscale` is its inverse, which Inductor would work out again for every value.

    `stored` has the centres and their state, and `aliases` the same memory under other names.
    Inductor would copy a tile that it reads and scatters by one name. No order of kernels can read
    an alias too late: a state's old values are read only by the store that replaces them, and the
    centres are stored last, as they need the state that was stored.
    """
    others = kept.float() * (slopes.others * (max_logit - slopes.log_total).exp())[:, None]
    slope = torch.where(rows == targets[:, None], slopes.target[:, None], others) * grad_scale
    gradient = product(slope.to(embeddings.dtype).T, embeddings).float()

    index = rows.long()
    moves = finite & ~frozen[index, None]
    old = {name: alias[index].float() for name, alias in aliases.items()}
    if margin.normalise:  # As `undo_directions`, with less to do for each value.
        along = (gradient * old["centres"]).sum(1, keepdim=True) * inv_norm.square()
        gradient = gradient - along * old["centres"]
    gradient = gradient * (inv_norm * unscale)
    advanced = optimiser.advance(old["centres"], old, gradient, lr)
    for offset, (name, values) in enumerate(advanced.items(), 1):
        _store(stored[name], rows, torch.where(moves, values, old[name]), seed + offset)
    state = {name: stored[name][index].float() for name in advanced}
    moved = optimiser.move(old["centres"], state, gradient, lr)
    _store(stored["centres"], rows, torch.where(moves, moved, old["centres"]), seed)


def _store(stored: Tensor, rows: Tensor, values: Tensor, seed: Tensor) -> None:
    if stored.dtype == torch.bfloat16:
        values = round_to_bf16(values, noise(rows, stored.shape[1], seed))
    stored[rows.long()] = values
