"""The head's maths in plain float64 autograd: one dense softmax, with no tiles and no ranks."""

import math

import torch
from torch.nn import functional


def reference_loss(embeddings, centres, labels, margin, *, classes=None, weights=None, quality=0):
    """`centres` is (classes, sub-centres * width). `classes` are those that take part."""
    centres = centres.view(len(centres), margin.sub_centres, -1)
    if margin.normalise:
        embeddings = embeddings / embeddings.norm(dim=-1, keepdim=True)
        centres = centres / centres.norm(dim=-1, keepdim=True)
    cosines = torch.einsum("bd,ckd->bck", embeddings, centres).amax(2)
    is_target = functional.one_hot(labels, len(centres)).bool()
    target = cosines[is_target]

    m2 = margin.m2 - margin.adaptive * quality
    m3 = margin.m3 + margin.adaptive * (1 + quality)
    moved = target
    if margin.m1 != 1 or margin.m2 or margin.adaptive:
        angle = margin.m1 * target.acos() + m2
        line = target - 1 - torch.as_tensor((math.pi - m2) / margin.m1, dtype=target.dtype).cos()
        moved = torch.where(angle > math.pi, line, angle.clamp_min(0).cos())
    if margin.straight:
        moved = target + (moved - target).detach()
    logits = margin.s * torch.where(is_target, (moved - m3)[:, None], cosines)

    used = torch.ones_like(is_target)
    if classes is not None:
        used &= torch.isin(torch.arange(len(centres)), torch.as_tensor(classes))
    if margin.filter_above:
        used &= (cosines <= margin.filter_above) | is_target
    losses = functional.cross_entropy(
        logits.masked_fill(~used, -math.inf), labels, reduction="none"
    )
    weights = torch.ones_like(losses) if weights is None else weights
    return (losses * weights).sum() / weights.sum()


def reference(embeddings, centres, labels, margin, **options):
    """The loss, and its gradients for the embeddings and the centres."""
    leaves = [tensor.double().requires_grad_() for tensor in (embeddings, centres)]
    loss = reference_loss(*leaves, labels, margin, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves)
