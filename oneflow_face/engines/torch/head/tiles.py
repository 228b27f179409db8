"""The maths of one tile of the head. One source is compiled for CPU and CUDA alike.

`head.py` has the formulas. B is the global batch, T the rows of a tile and D the embedding's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.product import product
from oneflow_face.engines.torch.head.rounding import noise, round_to_bf16
from oneflow_face.engines.torch.optimisers import Optimiser, State


class Samples(NamedTuple):
    """The global batch, as the tiles see it."""

    embeddings: Tensor
    """(B, D) unit vectors, in the precision of the matrix products."""
    target_rows: Tensor
    """(B,) the row of each label's nearest centre. It is negative if another shard has that."""


class OnlineSoftmax(NamedTuple):
    """The sums over the tiles so far, relative to their running maximum. Targets are left out."""

    max_logit: Tensor
    """(B,) the largest logit."""
    sum_exp: Tensor
    """(B,) the sum of exp(logit - max_logit)."""
    weighted_centres: Tensor
    """(B, D) the sum of exp(logit - max_logit) * unit centre."""


class Tile(NamedTuple):
    """What the forward pass of a tile leaves for its update."""

    rows: Tensor
    """(T,) rows of the centres, padded with the spare last class.

    They are int32, which CPUs compare several times faster, and are widened to index, as row * D
    can pass 2^31.
    """
    inv_norm: Tensor
    """(T, 1) one over each centre's length."""
    max_logit: Tensor
    """(B,) the running maximum after this tile."""
    exponentials: Tensor
    """(B, T) exp(logit - max_logit). It is empty if there was no room to keep it."""


class LogitGrads(NamedTuple):
    """What turns a tile's exponentials into d loss / d cosine."""

    log_total: Tensor
    """(B,) the log of the softmax's denominator, over all shards."""
    others: Tensor
    """(B,) d loss / d cosine of another class is this times its probability."""
    target: Tensor
    """(B,) d loss / d cosine of the target."""


class Storage(NamedTuple):
    """A shard's centres and their optimiser state."""

    tensors: State
    aliases: State
    """Second names for the same memory, through which the update reads.

    If it read and scattered one and the same tensor, Inductor would first copy the tile.
    """
    frozen: Tensor
    """(rows,) whether a centre is held still."""


class StepScalars(NamedTuple):
    """The scalars that all the tiles of one update share."""

    lr: Tensor
    finite: Tensor
    """If it is false, nothing changes."""
    rounding_seed: Tensor
    grad_scale: Tensor
    """It scales the logits' gradients up for their product, so that small ones survive in fp16."""
    unscale: Tensor
    """1 / grad_scale, which Inductor would otherwise work out again for every value."""


def normalise(vectors: Tensor, margin: Margin) -> tuple[Tensor, Tensor]:
    """Return the unit vectors and the inverse norms, unless the loss uses plain dot products."""
    if not margin.normalise:
        return vectors, torch.ones_like(vectors[:, :1])
    inv_norm = vectors.square().sum(1, keepdim=True).clamp_min(1e-10).rsqrt()
    return vectors * inv_norm, inv_norm


def _logits(
    samples: Samples, centres: Tensor, rows: Tensor, margin: Margin
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits (B, T), the unit centres (T, D) and their inverse norms (T, 1).

    Targets and padding get a logit of minus infinity.
    """
    unit, inv_norm = normalise(centres[rows.long()].float(), margin)
    unit = unit.to(samples.embeddings.dtype)
    cosines = product(samples.embeddings, unit, transposed=True).float()
    targets, each = samples.target_rows[:, None], margin.sub_centres
    left_out = (rows == targets) | (rows >= len(centres) - each)
    if each > 1:
        left_out |= rows // each == targets // each
        nearest = cosines.unflatten(1, (-1, each)).argmax(2, keepdim=True)
        left_out |= (nearest != torch.arange(each, device=rows.device)).flatten(1)
    if margin.filter_above:
        left_out |= cosines > margin.filter_above
    return (margin.s * cosines).masked_fill(left_out, -torch.inf), unit, inv_norm


def accumulate(
    sums: OnlineSoftmax, samples: Samples, centres: Tensor, rows: Tensor, margin: Margin
) -> tuple[OnlineSoftmax, Tile]:
    """The forward pass: add a tile to the online softmax."""
    logits, unit, inv_norm = _logits(samples, centres, rows, margin)
    max_logit = torch.maximum(sums.max_logit, logits.amax(1))
    exact = (logits - max_logit[:, None]).exp()
    rounded = exact.to(unit.dtype)
    rescale = (sums.max_logit - max_logit).exp()
    sums = OnlineSoftmax(
        max_logit=max_logit,
        weighted_centres=sums.weighted_centres * rescale[:, None] + product(rounded, unit).float(),
        sum_exp=sums.sum_exp * rescale + exact.sum(1),
    )
    return sums, Tile(rows=rows, inv_norm=inv_norm, max_logit=max_logit, exponentials=rounded)


def recompute(tile: Tile, samples: Samples, centres: Tensor, margin: Margin) -> Tile:
    """Compute the exponentials of a tile that did not keep them."""
    logits, _, _ = _logits(samples, centres, tile.rows, margin)
    exponentials = (logits - tile.max_logit[:, None]).exp().to(samples.embeddings.dtype)
    return Tile(tile.rows, tile.inv_norm, tile.max_logit, exponentials)


def update(
    storage: Storage,
    tile: Tile,
    samples: Samples,
    grads: LogitGrads,
    step: StepScalars,
    margin: Margin,
    optimiser: Optimiser,
) -> None:
    """The backward pass: make the gradient of a tile's centres, and step them in place.

    The compiler does not know that the aliases change, so data dependencies must put each read of
    an old value before its store. Old state is read only by the store that replaces it. The centres
    are stored last, because their new values are computed from the stored state.
    """
    rows, index, embeddings = tile.rows, tile.rows.long(), samples.embeddings
    factor = grads.others * (tile.max_logit - grads.log_total).exp()
    others = tile.exponentials.float() * factor[:, None]
    is_target = rows == samples.target_rows[:, None]
    cosine_grad = torch.where(is_target, grads.target[:, None], others) * step.grad_scale  # (B, T)
    gradient = product(cosine_grad.to(embeddings.dtype).T, embeddings).float()  # (T, D)

    moves = step.finite & ~storage.frozen[index, None]
    old = {name: alias[index].float() for name, alias in storage.aliases.items()}
    if margin.normalise:  # Normalising removes the gradient's component along the centre.
        along = (gradient * old["centres"]).sum(1, keepdim=True) * tile.inv_norm.square()
        gradient = gradient - along * old["centres"]
    gradient = gradient * (tile.inv_norm * step.unscale)
    advanced = optimiser.advance(old["centres"], old, gradient, step.lr)
    stored, seed = storage.tensors, step.rounding_seed
    for offset, (name, values) in enumerate(advanced.items(), 1):
        _store(stored[name], rows, torch.where(moves, values, old[name]), seed + offset)
    state = {name: stored[name][index].float() for name in advanced}
    moved = optimiser.move(old["centres"], state, gradient, step.lr)
    _store(stored["centres"], rows, torch.where(moves, moved, old["centres"]), seed)


def _store(stored: Tensor, rows: Tensor, values: Tensor, seed: Tensor) -> None:
    if stored.dtype == torch.bfloat16:
        values = round_to_bf16(values, noise(rows, stored.shape[1], seed))
    stored[rows.long()] = values
