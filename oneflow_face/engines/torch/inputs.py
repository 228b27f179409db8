"""A step's inputs. They reach the device in one upload, and lie at fixed addresses there."""

from collections.abc import Mapping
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
    vote: Tensor
    """1 if this rank has something to tell the others, and otherwise 0."""
    targets: Tensor
    """(passes, batch, width) from a teacher that the host runs; otherwise empty."""


class InputBuffer:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._shapes: list[tuple[int, ...]] = []

    def fill(self, **arrays: np.ndarray) -> Inputs:
        """Upload an array for each field. The tensors stay the same while the shapes do."""
        if self._shapes != [array.shape for array in arrays.values()]:
            self._allocate(arrays)
        staged = self._hardware.staging(len(self._bytes))
        on_host = staged.numpy()
        for name, array in arrays.items():
            on_host[self._spans[name]] = array.reshape(-1).view(np.uint8)
        self._bytes.copy_(self._hardware.send(staged))
        return self._inputs

    def _allocate(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._shapes = [array.shape for array in arrays.values()]
        self._spans: dict[str, slice] = {}
        size = 0
        for name, array in arrays.items():
            self._spans[name] = slice(size, size + array.nbytes)
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=self._hardware.device)
        views = {
            name: self._bytes[self._spans[name]].view(getattr(torch, a.dtype.name)).view(a.shape)
            for name, a in arrays.items()
        }
        self._inputs = Inputs(**{name: view.detach() for name, view in views.items()})
