"""Measure the ranges of channels, and equalise them, since int8 has one range for a whole tensor.

ReLU and PReLU commute with a positive factor. So between two convolutions a narrow channel can be
scaled up in the first and down again in the second, and the function stays the same. This is the
cross-layer equalisation of Nagel et al. (2019).
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.foreign.onnx_graph import attributes

Feed = dict[str, np.ndarray]
"""The graph's inputs for one run."""
_MOST_GAIN = 1000.0


@dataclass(frozen=True)
class Channels:
    """The least, greatest and mean number in each channel of a value."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    def reach(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    def span(self) -> tuple[float, float]:
        """Return the range that holds all channels, and zero, which padding needs exactly."""
        return min(float(self.low.min()), 0.0), max(float(self.high.max()), 0.0)

    def times(self, gain: np.ndarray) -> "Channels":
        return Channels(self.low * gain, self.high * gain, self.mean * gain)


def measure_channels(
    model: Any, values: Collection[tuple[str, int]], feeds: Iterable[Feed]
) -> dict[tuple[str, int], Channels]:
    """Measure values on `feeds`. Each is given by its name, and the axis of its channels."""
    if not values:
        return {}
    names = sorted({name for name, _ in values})
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(probe.SerializeToString(), "cpu", 0)
    found: dict[tuple[str, int], Channels] = {}
    for count, feed in enumerate(feeds, 1):
        arrays = dict(zip(names, session.run(names, feed), strict=True))
        for name, axis in values:
            rows = np.moveaxis(arrays[name], axis, 0).reshape(arrays[name].shape[axis], -1)
            new = Channels(rows.min(1), rows.max(1), rows.mean(1))
            old = found.get((name, axis), new)
            found[name, axis] = Channels(
                low=np.minimum(old.low, new.low),
                high=np.maximum(old.high, new.high),
                mean=old.mean + (new.mean - old.mean) / count,
            )
    return found


def find_consumers(graph: Any) -> dict[str, list[Any]]:
    """List the nodes that read each value. None stands for the graph's caller."""
    consumers: dict[str, list[Any]] = {output.name: [None] for output in graph.output}
    for node in graph.node:
        for name in node.input:
            consumers.setdefault(name, []).append(node)
    return consumers


def equalise_channels(model: Any, feeds: Iterable[Feed]) -> None:
    """Equalise the ModelProto in place, by the channels' ranges on `feeds`."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    pairs = _convolution_pairs(model.graph, stored)

    def scale(name: str, factors: np.ndarray) -> None:
        array = numpy_helper.to_array(stored[name])
        factors = factors.reshape(factors.shape + (1,) * (array.ndim - factors.ndim))
        stored[name].CopyFrom(numpy_helper.from_array((array * factors).astype(array.dtype), name))

    measured = measure_channels(model, [(first.output[0], 1) for first, _ in pairs], feeds)
    for first, second in pairs:
        reach = measured[first.output[0], 1].reach()
        outputs, per_group = stored[second.input[1]].dims[:2]
        groups = attributes(second).get("group", 1)
        # Half the widest channel's range is left spare, for images that calibration did not see.
        gain = np.clip(reach.max() / 2 / np.maximum(reach, 1e-30), 1, _MOST_GAIN)
        if per_group > 1:  # A filter has one range too, so it can take only half of the burden.
            gain = np.sqrt(gain)
        for name in filter(None, first.input[1:]):
            scale(name, gain)
        scale(second.input[1], (1 / gain).reshape(groups, -1).repeat(outputs // groups, axis=0))


def _convolution_pairs(graph: Any, stored: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Find the convolutions that feed only one other, where neither shares its weights."""
    consumers = find_consumers(graph)

    def after(node: Any) -> Any:
        found = consumers.get(node.output[0], [])
        return found[0] if len(found) == 1 else None

    def is_convolution(node: Any) -> bool:
        if node is None or node.op_type != "Conv":
            return False
        own = all(
            name in stored and len(consumers[name]) == 1 for name in filter(None, node.input[1:])
        )
        return own and len(stored[node.input[1]].dims) == 4

    pairs = []
    for first in filter(is_convolution, graph.node):
        second = after(first)
        if second is not None and second.op_type in ("Relu", "PRelu"):
            second = after(second)
        if is_convolution(second):
            pairs.append((first, second))
    return pairs
