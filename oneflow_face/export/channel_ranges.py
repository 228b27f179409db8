"""Cross-layer equalisation (Nagel et al., 2019), since int8 has one range for a whole tensor.

ReLU and PReLU commute with a positive factor. So between two convolutions a narrow channel can be
scaled up in the first and down again in the second, and the function stays the same.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.foreign.onnx_graph import attributes

_MOST_GAIN = 1000.0


def equalise_channels(model: Any, feeds: Iterable[dict[str, np.ndarray]]) -> None:
    """Equalise the ModelProto in place, by the channels' ranges on `feeds`."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    pairs = _convolution_pairs(model.graph, stored)
    if not pairs:
        return

    def scale(name: str, factors: np.ndarray) -> None:
        array = numpy_helper.to_array(stored[name])
        factors = factors.reshape(factors.shape + (1,) * (array.ndim - factors.ndim))
        stored[name].CopyFrom(numpy_helper.from_array((array * factors).astype(array.dtype), name))

    ranges = _ranges(model, [first.output[0] for first, _ in pairs], feeds)
    for (first, second), reach in zip(pairs, ranges, strict=True):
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
    consumers: dict[str, list[Any]] = {output.name: [None] for output in graph.output}
    for node in graph.node:
        for name in node.input:
            consumers.setdefault(name, []).append(node)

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


def _ranges(model: Any, values: list[str], feeds: Iterable[dict[str, np.ndarray]]) -> list[Any]:
    """Measure the largest magnitude in each channel of each of the named `values`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, values))
    session = open_session(probe.SerializeToString(), "cpu", 0)
    found = [[abs(each).max((0, 2, 3)) for each in session.run(values, feed)] for feed in feeds]
    return [np.max(ranges, axis=0) for ranges in zip(*found, strict=True)]
