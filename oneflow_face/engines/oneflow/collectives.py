"""The usual collectives, on one rank's tensor. All ranks call each of them together.

OneFlow has no call for them. It runs one whenever a global tensor changes its layout (its SBP).
"""

import time

import numpy as np
import oneflow as flow

from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT, SUM, Layout, piece, to_numpy


def all_reduce(layout: Layout, tensor: flow.Tensor) -> flow.Tensor:
    return piece(tensor.to_global(layout.placement, SUM).to_global(sbp=BROADCAST))


def all_gather(layout: Layout, tensor: flow.Tensor) -> flow.Tensor:
    return piece(tensor.to_global(layout.placement, SPLIT).to_global(sbp=BROADCAST))


def reduce_scatter(layout: Layout, tensor: flow.Tensor) -> flow.Tensor:
    return piece(tensor.to_global(layout.placement, SUM).to_global(sbp=SPLIT))


def broadcast(layout: Layout, tensor: flow.Tensor) -> flow.Tensor:
    """Return rank 0's tensor."""
    return piece(tensor.to_global(layout.placement, BROADCAST))


_BY_NAME = {
    "all-reduce": all_reduce,
    "all-gather": all_gather,
    "reduce-scatter": reduce_scatter,
    "broadcast": broadcast,
}


def run_collective(device: str, name: str, own: np.ndarray) -> tuple[np.ndarray, float]:
    """Run one collective for `collective_check`, and return its result and its seconds."""
    layout = Layout(device)
    tensor = layout.local(own)
    to_numpy(tensor[:1])  # Reading a value waits for the device.
    started = time.perf_counter()
    result = _BY_NAME[name](layout, tensor)
    to_numpy(result[:1])
    seconds = time.perf_counter() - started
    return to_numpy(result), seconds
