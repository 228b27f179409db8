"""AdaFace's measure of an image's quality: its embedding's norm, against the usual norm."""

import torch
from torch import Tensor

_MEMORY = 0.99


class Quality:
    """The running statistics move once a step, so accumulated passes equal one large batch."""

    def __init__(self, h: float, device: torch.device) -> None:
        self._h = h
        self.statistics = torch.zeros(2, device=device)
        """The mean and standard deviation of the norms. Both are 0 until the first step ends."""

    def of(self, norms: Tensor) -> Tensor:
        """Return each image's quality, from -1 to 1."""
        mean, deviation = self.statistics
        return ((norms - mean) / (deviation + 1e-3) * self._h).clamp(-1, 1) * (mean > 0)

    def update(self, norms_and_weights: Tensor, finite: Tensor) -> None:
        """Move the statistics towards this batch's. Unreadable images have weight 0."""
        norms, weights = norms_and_weights.unbind(1)
        shares = weights / weights.sum()
        mean = (shares * norms).sum()
        deviation = (shares * (norms - mean).square()).sum().sqrt()
        old, batch = self.statistics, torch.stack([mean, deviation])
        new = torch.where(old[0] > 0, _MEMORY * old + (1 - _MEMORY) * batch, batch)
        old.copy_(torch.where(finite & weights.any(), new, old))
