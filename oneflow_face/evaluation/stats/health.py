"""Figures that show whether embeddings have collapsed or diverged, whatever the labels say."""

import logging
from dataclasses import dataclass

log = logging.getLogger(__name__)

COLLAPSED_BELOW = 0.05
"""At this spread the mean squared distance of a pair is half a step of the threshold grid."""


@dataclass(frozen=True)
class Health:
    xnorm: float
    """The mean length of a raw embedding."""
    spread: float
    """The RMS distance of the unit features from their mean: 0 if all are equal, 1 at most."""
    not_finite: int
    """Embeddings with a NaN or an infinity. They count as zero."""

    @property
    def is_sound(self) -> bool:
        return not self.not_finite and self.spread >= COLLAPSED_BELOW

    def summary(self) -> dict[str, float]:
        return {"xnorm": self.xnorm, "spread": self.spread}

    def warn(self, name: str) -> None:
        if self.not_finite:
            log.warning(
                f"{name}: {self.not_finite:,} embeddings are not finite, and count as zero. "
                "The weights or the BatchNorm statistics have diverged."
            )
        elif self.spread < COLLAPSED_BELOW:
            log.warning(
                f"{name}: the embeddings have collapsed: their spread is {self.spread:.4f}, and a "
                "healthy one is near 1. An untrained model may do this, and a very short run "
                "needs `refresh_bn=True`. Otherwise, lower `lr`, or set `warmup_epoch` or "
                "`margin_warmup_epoch`."
            )
