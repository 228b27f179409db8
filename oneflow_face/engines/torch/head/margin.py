"""How cosines become logits. The target's is s * (cos(m1 * theta + m2) - m3)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oneflow_face.config.losses import LOSS_KEYS, LOSSES
from oneflow_face.config.settings import HeadSettings

# The slope has sin(theta) below the line, so the angle is kept away from 0 and pi.
COSINE_LIMIT = 1 - 1e-6


@dataclass(frozen=True)
class Margin:
    """ArcFace by default. CosFace is `Margin(m2=0, m3=0.4)`."""

    s: float = 64.0
    m1: float = 1.0
    m2: float = 0.5
    m3: float = 0.0
    adaptive: float = 0.0
    """AdaFace's m: an image of quality q gets -m * q more of m2, and m * (1 + q) more of m3."""
    straight: bool = False
    """Take the slope to be 1 everywhere, as arcface_torch does."""
    normalise: bool = True
    """Off, logits are plain dot products."""
    sub_centres: int = 1
    """A class's cosine is that of the nearest of its centres."""
    filter_above: float = 0.0
    """Other classes with a higher cosine are left out. 0 is off."""

    @staticmethod
    def from_settings(settings: HeadSettings) -> "Margin":
        loss = LOSSES[settings.loss]
        return MARGINS[loss.margin](
            s=settings.loss_s,
            m1=settings.loss_m1,
            m2=settings.loss_m2,
            m3=settings.loss_m3,
            **{key: getattr(settings, key) for key in loss.keys if key not in LOSS_KEYS},
            normalise=loss.normalised,
            straight=settings.margin_gradient == "straight",
            sub_centres=settings.sub_centres,
            filter_above=settings.interclass_filtering_threshold,
        )

    def apply(self, cosine: Tensor, quality: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The target's cosine with `share` of the margins applied, and the slope of that."""
        m1 = 1 + share * (self.m1 - 1)
        m2 = share * (self.m2 - self.adaptive * quality)
        m3 = share * (self.m3 + self.adaptive * (1 + quality))
        if self.m1 == 1 and self.m2 == self.adaptive == 0:
            return cosine - m3, torch.ones_like(cosine)
        theta = cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()
        angle = (m1 * theta + m2).clamp_min(0)
        # Past pi the cosine would rise again, so a line of slope 1 carries on from -1.
        past_pi = angle > math.pi
        value = torch.where(past_pi, cosine - 1 - ((math.pi - m2) / m1).cos(), angle.cos())
        slope = torch.where(past_pi | self.straight, 1, m1 * angle.sin() / theta.sin())
        return value - m3, slope


def _adaface(adaface_m: float, adaface_h: float, **options: Any) -> Margin:
    """`adaface_h` shapes the quality, which the head keeps."""
    return Margin(adaptive=adaface_m, **options)


MARGINS: dict[str, Callable[..., Margin]] = {"combined": Margin, "adaface": _adaface}
"""By `Loss.margin`. A new one is a subclass with its own `apply`, and its loss's keys as fields."""
