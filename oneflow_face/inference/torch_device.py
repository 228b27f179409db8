"""Tiles of a matrix product on a GPU. `TileDevice` says what each method does."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class TorchDevice:
    def __init__(self, device: str, tile: int = 4096) -> None:
        self._device, self.tile = torch.device(device), tile

    def put(self, array: np.ndarray) -> Tensor:
        # torch takes no read-only memory, which a file's map may be.
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._device)

    def fetch(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        with _without_tf32():
            return first.float() @ second.float().T

    def maximum(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.maximum(first, second)

    def flatnonzero(self, mask: Tensor) -> Tensor:
        return mask.flatten().nonzero().flatten()

    def kth_highest(self, tile: Tensor, k: int) -> Tensor:
        return tile.topk(k, dim=1).values[:, -1:]

    def draw(self, random: np.random.Generator, below: int, count: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(int(random.integers(1 << 63)))
        return torch.randint(below, (count,), generator=generator, device=self._device)

    def tally(self, counts: Tensor, values: Tensor, zero: int) -> None:
        slots = values.ceil().long() + zero
        counts.index_add_(0, slots, torch.ones_like(slots))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn off training's TF32, whose 10-bit mantissas would move cosines by 1e-4."""
    matmul = torch.backends.cuda.matmul
    # torch has two switches. Only the new one can always be read, and only the old one sets both.
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True
