"""The margin softmax on global tensors. OneFlow derives the collectives from their placement."""

import math

import oneflow as flow

from oneflow_face.config.losses import LOSSES
from oneflow_face.config.settings import HeadSettings, Settings
from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT

_EDGE = 1 - 1e-6
_WIDEST_GAP = 20.0


def sample_losses(
    embeddings: flow.Tensor,
    centres: flow.Tensor,
    labels: flow.Tensor,
    mask: flow.Tensor,
    share: flow.Tensor | None,
    settings: Settings,
) -> tuple[flow.Tensor, flow.Tensor]:
    """Return each image's loss, and whether its own centre is the nearest.

    Any `share` scales the margins.
    """
    normalised = LOSSES[settings.loss].normalised
    by_image = BROADCAST if settings.model_parallel else SPLIT
    labels = labels.to_global(sbp=by_image)
    # Without grad_sbp every rank runs backward on the whole batch, and BatchNorm's goes wrong.
    embeddings = embeddings.to_global(sbp=by_image, grad_sbp=SPLIT)
    if normalised:
        embeddings, centres = _normalise(embeddings), _normalise(centres)
    # (images, slots), split by class or else by image. Mixed precision ends at this product.
    logits = flow._C.amp_black_identity(flow.matmul(embeddings, centres, transpose_b=True))
    slots = flow.arange(len(mask), placement=mask.placement, sbp=BROADCAST).to_global(sbp=mask.sbp)
    is_target = (slots.unsqueeze(0) == labels.unsqueeze(1)).float()
    plain = (logits * is_target).sum(dim=1, keepdim=True).to_global(sbp=by_image)
    nearest = (logits.detach() + mask.unsqueeze(0)).amax(dim=1, keepdim=True)
    correct = (plain.detach() >= nearest.to_global(sbp=by_image)).float().squeeze(1)
    target = plain
    if normalised:
        target = settings.loss_s * _apply_margin(plain, share, settings)
        logits, plain = settings.loss_s * logits, settings.loss_s * plain
    logits = logits + is_target * (target - plain) + mask.unsqueeze(0)
    if settings.graph:
        return flow._C.sparse_softmax_cross_entropy(logits, labels), correct

    # OneFlow's eager class-split softmax floors probabilities at 1e-20, which stops the gradient
    # of the worst images. Far below the best class the loss is linear in the target logit, to
    # within exp(-gap), so the target is raised by a constant that is added to the loss again.
    best = logits.detach().amax(dim=1, keepdim=True).to_global(sbp=by_image)
    offset = flow.relu(best - target.detach() - _WIDEST_GAP)
    losses = flow._C.sparse_softmax_cross_entropy(logits + is_target * offset, labels)
    return losses + offset.squeeze(1), correct


def _normalise(rows: flow.Tensor) -> flow.Tensor:
    rows = flow._C.amp_black_identity(rows)
    return rows * flow.rsqrt(rows.square().sum(dim=1, keepdim=True).clamp(min=1e-10))


def _apply_margin(
    cosine: flow.Tensor, share: flow.Tensor | None, settings: HeadSettings
) -> flow.Tensor:
    """Compute cos(m1 * theta + m2) - m3 for (images, 1). Past pi it goes on with slope 1."""
    m1, m2, m3 = settings.loss_m1, settings.loss_m2, settings.loss_m3
    if m1 == 1 and m2 == 0:
        return cosine - (m3 if share is None else m3 * share)
    inside = cosine + (cosine.clamp(-_EDGE, _EDGE) - cosine).detach()
    if share is None:
        column = (inside.detach().squeeze(1) * 0).long()
        turned = flow._C.combined_margin_loss(inside, column, m1=m1, m2=m2, m3=m3)
        limit = math.cos((math.pi - m2) / m1)
    else:  # The operator's margins are constants of the graph, so a warm-up spells it out.
        m1, m2, m3 = 1 + (m1 - 1) * share, m2 * share, m3 * share
        turned = flow.cos(m1 * flow.acos(inside) + m2) - m3
        limit = flow.cos((math.pi - m2) / m1)
    result = flow.where(inside < limit, cosine - 1 - limit - m3, turned)
    if settings.margin_gradient == "straight":
        return cosine + (result - cosine).detach()
    return result
