"""Stochastic rounding to bf16, so that updates smaller than its spacing still count on average."""

import numpy as np
import torch
from torch import Tensor

from oneflow_face.distributed.shard import Shard
from oneflow_face.seeds import Purpose, key


def rounding_seed(seed: int, step: int, shard: Shard) -> np.ndarray:
    return np.array(key(seed, Purpose.ROUNDING, step, shard.start) % 2**30, np.int32)


def noise(rows: Tensor, width: int, seed: Tensor) -> Tensor:
    """Hash 32 bits for each value of some rows: int32 (rows, width). The products wrap."""
    starts = (rows.to(torch.int32) * 0x2C1B3C6D + seed) * 0x297A2D39
    # Inductor would fold a factor on the columns into C++ index arithmetic, which must not wrap.
    # On a GPU, torch before 2.13 gives an arange the type of the kernel's indices, which is int64
    # for a large shard. Only a cast of the sum undoes that, and it would slow a CPU down.
    kind = torch.int32 if rows.device.type == "cpu" else torch.int64
    mixed = (starts[:, None] + torch.arange(width, dtype=kind, device=rows.device)).to(torch.int32)
    mixed = (mixed ^ (mixed >> 15)) * 0x45D9F3B
    mixed = (mixed ^ (mixed >> 13)) * 0x27D4EB2F
    return mixed ^ (mixed >> 16)


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """Round away from zero with a probability equal to the share of the gap that is covered.

    bf16 is the upper half of a float32, so adding 16 random bits carries with that probability.
    """
    carried = values.view(torch.int32) + (noise & 0xFFFF)
    return (carried & -0x10000).view(torch.float32).to(torch.bfloat16)
