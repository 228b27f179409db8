"""Bare matrix products: the machine's peak, and the floor under the head."""

import math
import time

import torch
from torch import Tensor

from oneflow_face.bench.subject import Step
from oneflow_face.engines.tiling import tiling
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.product import product

_SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
_SECONDS_PER_SIDE = 0.15


def peak_flops(hardware: Hardware) -> float:
    """Per second, in the fastest of some square products at the precision in use."""
    best = 0.0
    for side in _SIDES[hardware.device.type]:
        left, right = (_noise(hardware, side, side) for _ in range(2))
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < _SECONDS_PER_SIDE:
            hardware.wait()
            started = time.perf_counter()
            product(left, right.T)
            hardware.wait()
            times.append(time.perf_counter() - started)
        best = max(best, 2 * side**3 / min(times))
    return best


def head_flops(rows: int, batch: int, width: int) -> int:
    """Logits, the embeddings' gradient and the centres' gradient."""
    return 3 * 2 * rows * batch * width


def head_floor(hardware: Hardware, rows: int, batch: int, width: int) -> Step:
    """Those three products, on one tile over and over. No centre is fetched or stored."""
    tile = tiling(rows, batch, width, hardware.device.type, hardware.dtype.itemsize).rows
    embeddings, centres = _noise(hardware, batch, width), _noise(hardware, tile, width)

    def step() -> None:
        for _ in range(math.ceil(rows / tile)):
            logits = product(embeddings, centres.T)
            product(logits, centres)
            product(logits.T, embeddings)

    return step


def _noise(hardware: Hardware, *shape: int) -> Tensor:
    return torch.rand(shape, device=hardware.device).sub_(0.5).to(hardware.dtype)
