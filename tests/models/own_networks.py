"""Backbones as users write them, sound and unsound."""

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    """It has a `view`, a lazy layer, an unused one, and a random buffer that is not saved."""

    def __init__(self, embedding_size, image_size):
        super().__init__()
        self.stages = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.GELU())
        self.linear = nn.LazyLinear(embedding_size)
        self.dropout = nn.Dropout(0.2)
        self.unused = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.full((embedding_size,), 3.0))
        pattern = torch.tensor(np.random.rand(1, 3, image_size, image_size))
        self.register_buffer("pattern", pattern, persistent=False)

    def forward(self, x):
        x = self.stages(x + self.pattern)
        return self.gain * self.linear(self.dropout(x.view(x.size(0), -1)))


class Staged(nn.Sequential):
    """It has no buffer."""

    def __init__(self, embedding_size, image_size):
        super().__init__(
            nn.Flatten(), nn.Linear(3 * image_size**2, 8), nn.Tanh(), nn.Linear(8, embedding_size)
        )

    def stages(self):
        return list(self)


class Branching(Staged):
    def stages(self):
        return [*self, lambda x: x if x.isfinite().all() else -x]


class Auxiliary(Plain):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


def too_wide(embedding_size, image_size):
    return Staged(embedding_size + 1, image_size)


def for_another_size(embedding_size, image_size):
    return Plain(embedding_size, image_size + 1)


def frozen(**sizes):
    return Staged(**sizes).requires_grad_(False)


def infinite(**sizes):
    module = Staged(**sizes)
    module.register_buffer("mask", torch.tensor(-np.inf))
    return module


def forgetful(**sizes):
    Staged(**sizes)


def without_arguments():
    return Staged(8, 16)


class Recomputed(Staged):
    """It runs its last layer under a checkpoint, and then once more outside."""

    reentrant = False

    def stages(self):
        *first, last = self
        return [*first, lambda x: checkpoint(last, x, use_reentrant=self.reentrant) + last(-x / 2)]


class Reentrant(Recomputed):
    reentrant = True
