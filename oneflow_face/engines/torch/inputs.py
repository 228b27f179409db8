"""All that changes from step to step, at fixed addresses on the device, sent in one upload."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneflow_face.engines.torch.device import Hardware

_ALIGNMENT = 64  # In bytes: compiled kernels load whole vectors.


class Inputs(NamedTuple):
    images: Tensor
    """uint8 (passes, batch, size, size, 3)."""
    weights: Tensor
    """(passes, batch)."""
    labels: Tensor
    """(passes, ranks * batch)."""
    rows: Tensor
    """(tiles, rows of a tile) of the head; empty if it uses them all."""
    lr: Tensor
    head_lr: Tensor
    margin: Tensor
    rounding_seed: Tensor
    targets: Tensor
    """(passes, batch, width) from a teacher that the host runs; otherwise empty."""


class InputBuffer:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._shapes: list[tuple[int, ...]] = []

    def fill(self, *arrays: np.ndarray) -> Inputs:
        """The same object each time, for as long as the shapes stay."""
        if self._shapes != [array.shape for array in arrays]:
            self._allocate(arrays)
        staged = self._hardware.staging(len(self._bytes))
        on_host = staged.numpy()
        for array, span in zip(arrays, self._spans, strict=True):
            on_host[span] = array.reshape(-1).view(np.uint8)
        self._bytes.copy_(self._hardware.send(staged))
        return self._inputs

    def _allocate(self, arrays: Sequence[np.ndarray]) -> None:
        self._shapes = [array.shape for array in arrays]
        self._spans: list[slice] = []
        size = 0
        for array in arrays:
            self._spans.append(slice(size, size + array.nbytes))
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=self._hardware.device)
        views = (
            self._bytes[span].view(getattr(torch, array.dtype.name)).view(array.shape).detach()
            for array, span in zip(arrays, self._spans, strict=True)
        )
        self._inputs = Inputs(*views)
