"""Conversions between NumPy arrays, one rank's local tensors and the job's global tensors."""

from typing import Any

import numpy as np
import oneflow as flow

BROADCAST = flow.sbp.broadcast
SPLIT = flow.sbp.split(0)
SUM = flow.sbp.partial_sum


class Layout:
    """The placement of global tensors, which has one device for each rank."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.rank = flow.env.get_rank()
        self.size = flow.env.get_world_size()
        self.placement = flow.placement(device, list(range(self.size)))

    def local(self, array: np.ndarray) -> flow.Tensor:
        return flow.from_numpy(np.array(array, order="C")).to(self.device)

    def join(self, array: np.ndarray, sbp: Any) -> flow.Tensor:
        """Make a global tensor from each rank's `array`. All ranks call this together."""
        return self.local(array).to_global(self.placement, sbp)

    def zeros(self, shape: tuple[int, ...], sbp: Any) -> flow.Tensor:
        return flow.zeros(*shape, placement=self.placement, sbp=sbp)


def piece(tensor: flow.Tensor) -> flow.Tensor:
    """Return this rank's piece of a global tensor, as a view."""
    return tensor.to_local().detach()


def to_numpy(tensor: flow.Tensor) -> np.ndarray:
    """Copy a tensor to the host. On the CPU, `numpy()` alone is a view."""
    return tensor.numpy().copy()
