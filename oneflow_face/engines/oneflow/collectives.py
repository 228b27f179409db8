"""Single collectives, for their trial. In OneFlow each is a change of a tensor's layout."""

import time

import numpy as np

from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT, SUM, Layout, piece, to_numpy

_CHANGES = {
    "all-reduce": (SUM, BROADCAST),
    "all-gather": (SPLIT, BROADCAST),
    "reduce-scatter": (SUM, SPLIT),
}


def exchange(device: str, name: str, own: np.ndarray) -> tuple[np.ndarray, float]:
    layout = Layout(device)
    tensor = layout.local(own)
    to_numpy(tensor[:1])  # Reading a value waits for the device.
    started = time.perf_counter()
    if name == "broadcast":
        tensor = tensor.to_global(layout.placement, BROADCAST)
    else:
        before, after = _CHANGES[name]
        tensor = tensor.to_global(layout.placement, before).to_global(sbp=after)
    to_numpy(piece(tensor)[:1])
    seconds = time.perf_counter() - started
    return to_numpy(piece(tensor)), seconds
