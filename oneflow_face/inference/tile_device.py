"""Where tiles of a matrix product are computed and reduced: on the host, or on a GPU.

Code that works on tiles is written once. It uses these methods, and otherwise only the indexing
and arithmetic that NumPy and PyTorch spell alike. It fetches what it has picked, never a tile.
"""

import importlib.util
import logging
from typing import Any, Protocol, TypeAlias

import numpy as np

from oneflow_face.engines.torch.builds import find_mismatch
from oneflow_face.system.gpus import visible_gpus

log = logging.getLogger(__name__)

DeviceArray: TypeAlias = Any
"""A NumPy array on the host, and a tensor on a GPU."""


class TileDevice(Protocol):
    @property
    def tile(self) -> int:
        """The side of a tile that suits the device."""

    def put(self, array: np.ndarray) -> DeviceArray:
        """Move an array to the device. The result may share its memory."""

    def fetch(self, array: DeviceArray) -> np.ndarray: ...

    def product(self, first: DeviceArray, second: DeviceArray) -> DeviceArray:
        """Compute `first @ second.T` in full float32, whatever type the rows have."""

    def maximum(self, first: DeviceArray, second: DeviceArray) -> DeviceArray: ...

    def flatnonzero(self, mask: DeviceArray) -> DeviceArray: ...

    def kth_highest(self, tile: DeviceArray, k: int) -> DeviceArray:
        """Return the k-th highest value of each row, as a column."""

    def draw(self, random: np.random.Generator, below: int, count: int) -> DeviceArray:
        """Draw `count` uniform integers in [0, below), with replacement."""

    def tally(self, counts: DeviceArray, values: DeviceArray, zero: int) -> None:
        """Add 1 to `counts[zero + ceil(value)]` for each value."""


class NumpyDevice:
    def __init__(self, tile: int = 1024) -> None:
        self.tile = tile

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def fetch(self, array: np.ndarray) -> np.ndarray:
        return array

    def product(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(first, np.float32) @ np.asarray(second, np.float32).T

    def maximum(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(first, second)

    def flatnonzero(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask)

    def kth_highest(self, tile: np.ndarray, k: int) -> np.ndarray:
        return np.partition(tile, -k, axis=1)[:, -k, None]

    def draw(self, random: np.random.Generator, below: int, count: int) -> np.ndarray:
        return random.integers(below, size=count)

    def tally(self, counts: np.ndarray, values: np.ndarray, zero: int) -> None:
        np.add.at(counts, np.ceil(values).astype(np.intp) + zero, 1)


HOST: TileDevice = NumpyDevice()


def open_tile_device(wanted: str, local_rank: int = 0) -> TileDevice:
    """Take this rank's GPU, unless `wanted` is cpu or there is none. Only a GPU imports torch."""
    gpus = [] if wanted == "cpu" else visible_gpus()
    if not gpus:
        return HOST
    # Ranks that run an ONNX file on the CPU may outnumber the GPUs.
    index = local_rank % len(gpus)
    if importlib.util.find_spec("torch") is None:
        cause = "torch is not installed."
    elif mismatch := find_mismatch(index + 1):
        cause = mismatch.message
    else:
        from oneflow_face.inference.torch_device import TorchDevice

        return TorchDevice(f"cuda:{index}")
    log.warning("Embeddings are compared on the CPU, which is slower, because %s", cause)
    return HOST
