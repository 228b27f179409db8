"""Rewrite chosen layers of an ONNX graph in QDQ form, which runtimes fuse into integer kernels.

onnxruntime's own quantiser calibrates again at every call, so it is too slow to search with. It
also gives a convolution's output the range that it has before its ReLU, most of which is unused.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oneflow_face.export.channel_ranges import Channels, Feed, find_consumers, measure_channels
from oneflow_face.weights.foreign.onnx_graph import attributes

_MOST_WEIGHT = 63  # x86 CPUs without VNNI overflow on weights of all 8 bits.
_MOST_BIAS = 2**30  # The other half of the int32 accumulator is for the products.
_LEAST_SCALE = 1e-15  # The product of two scales must be a normal float32.
_LEAST_SHARE = 1e-3  # In smoothing, no channel counts as narrower than this share of the widest.


class Int8Layer:
    """The nodes and constants that take the place of one convolution or linear layer."""

    def __init__(self, node: Any, stored: dict[str, Any], inputs: Channels, number: int) -> None:
        self.output: str = node.output[0]
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._prefix = f"int8_{number}"
        value, axis = node.input[0], _output_axis(node)
        # (outputs, inputs of one group, ...)
        weight = np.moveaxis(numpy_helper.to_array(stored[node.input[1]]), axis, 0)
        self.weight_count: int = weight.size
        bias = np.zeros(len(weight))
        if name := _bias_name(node):
            bias += numpy_helper.to_array(stored[name]).ravel()
        if node.op_type != "Conv":
            gain = _smoothing_gain(weight, inputs)
            value = self._add("Mul", value, self._constant(gain))
            weight, inputs = weight / gain, inputs.times(gain)
        value, input_scale = self._round(value, inputs)

        filters = weight.reshape(len(weight), -1)
        scale = np.maximum(abs(filters).max(1) / _MOST_WEIGHT, abs(bias) / input_scale / _MOST_BIAS)
        scale = np.maximum(scale, _LEAST_SCALE).astype(np.float32)
        integers = np.round(filters / scale[:, None])
        shaped = np.moveaxis(integers.reshape(weight.shape), 0, axis)
        operands = [value, self._dequantised(shaped.astype(np.int8), scale, axis)]
        if node.op_type != "MatMul":
            lost = (filters - integers * scale[:, None]).reshape(*weight.shape[:2], -1).sum(2)
            bias += _mean_output(lost, inputs.mean)
            scale = scale * input_scale
            operands.append(self._dequantised(np.round(bias / scale).astype(np.int32), scale, 0))
        self._result = self._add(node.op_type, *operands, **attributes(node))

    def round_output(self, outputs: Channels, *, fence: bool) -> None:
        """Round the result too, as the integer kernel of a convolution needs.

        onnxruntime takes a float layer that lies between two roundings for an oversight, and
        quantises its weights on loading, with one scale for all channels. A `fence` prevents that.
        """
        self._result, _ = self._round(self._result, outputs)
        if fence:
            ends = (self._constant(np.float32(end)) for end in outputs.span())
            self._result = self._add("Clip", self._result, *ends)

    def _round(self, value: str, channels: Channels) -> tuple[str, np.float32]:
        """Pass a value through uint8. Return the result's name, and the size of one step."""
        low, high = channels.span()
        scale = np.float32(max((high - low) / 255, _LEAST_SCALE))
        grid = self._constant(scale), self._constant(np.uint8(round(-low / float(scale))))
        return self._add(
            "DequantizeLinear", self._add("QuantizeLinear", value, *grid), *grid
        ), scale

    def _dequantised(self, integers: np.ndarray, scale: np.ndarray, axis: int) -> str:
        arrays = integers, scale, np.zeros(len(scale), integers.dtype)
        return self._add("DequantizeLinear", *map(self._constant, arrays), axis=axis)

    def _constant(self, array: Any) -> str:
        name = f"{self._prefix}_constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _add(self, op_type: str, *inputs: str, **settings: Any) -> str:
        name = f"{self._prefix}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **settings))
        return name


def int8_layers(model: Any, feeds: Iterable[Feed]) -> list[Int8Layer]:
    """Calibrate every layer that can run in int8, in the graph's order."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    consumers = find_consumers(model.graph)
    nodes = [node for node in model.graph.node if _can_be_int8(node, stored)]

    def input_of(node: Any) -> tuple[str, int]:
        return node.input[0], 1 if node.op_type == "Conv" else -1

    def output_of(node: Any) -> tuple[str, int]:
        """Look past a ReLU or ReLU6, since what it cuts off needs none of the 256 steps."""
        first, *others = consumers.get(node.output[0], [None])
        cut = first is not None and not others and first.op_type in ("Relu", "Clip")
        return (first if cut else node).output[0], 1

    convolutions = [node for node in nodes if node.op_type == "Conv"]
    measured = measure_channels(
        model, {*map(input_of, nodes), *map(output_of, convolutions)}, feeds
    )
    layers = []
    for number, node in enumerate(nodes):
        layer = Int8Layer(node, stored, measured[input_of(node)], number)
        if node.op_type == "Conv":
            after = (each.op_type for each in consumers.get(layer.output, []) if each is not None)
            layer.round_output(measured[output_of(node)], fence="Conv" in after)
        layer.nodes[-1].output[0] = layer.output
        layers.append(layer)
    return layers


def with_layers(model: Any, layers: Sequence[Int8Layer]) -> Any:
    """Return a copy of the ModelProto in which these layers are int8, and the rest stays float."""
    replacing = {layer.output: layer.nodes for layer in layers}
    nodes = [new for old in model.graph.node for new in replacing.get(old.output[0], [old])]
    unused = _inputs_of(model.graph.node) - _inputs_of(nodes)
    constants = [tensor for tensor in model.graph.initializer if tensor.name not in unused]
    constants += [tensor for layer in layers for tensor in layer.constants]
    graph = helper.make_graph(
        nodes, model.graph.name, model.graph.input, model.graph.output, constants
    )
    return onnx.ModelProto(
        graph=graph,
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        doc_string=model.doc_string,
        metadata_props=model.metadata_props,
    )


def _inputs_of(nodes: Iterable[Any]) -> set[str]:
    return {name for node in nodes for name in node.input}


def _can_be_int8(node: Any, stored: dict[str, Any]) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    if not all(name in stored for name in filter(None, node.input[1:])):
        return False
    weight = stored[node.input[1]]
    if weight.data_type != onnx.TensorProto.FLOAT:
        return False
    if node.op_type == "Conv":
        # The first and the depthwise convolutions gain least from int8, and lose most.
        return weight.dims[1] not in (1, 3)
    settings, bias = attributes(node), _bias_name(node)
    plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    one_row = not bias or np.prod(stored[bias].dims[:-1]) == 1
    return bool(len(weight.dims) == 2 and plain and one_row)


def _bias_name(node: Any) -> str:
    return node.input[2] if len(node.input) > 2 else ""


def _output_axis(node: Any) -> int:
    """Return the axis of a layer's weight that runs over its outputs."""
    return 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1


def _smoothing_gain(weight: np.ndarray, inputs: Channels) -> np.ndarray:
    """Share each input channel's range evenly with its weights (SmoothQuant; Xiao et al., 2023).

    A few channels of a transformer's or ConvNeXt's activations are far wider than the others.
    """

    def shares(sizes: np.ndarray) -> np.ndarray:
        return sizes / np.maximum(sizes.max(-1, keepdims=True), _LEAST_SCALE)

    in_weights = np.maximum(shares(abs(weight)).max(0), _LEAST_SHARE)
    in_inputs = np.maximum(shares(inputs.reach()), _LEAST_SHARE)
    return np.sqrt(in_weights / in_inputs).astype(np.float32)


def _mean_output(weight: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Apply (outputs, inputs of one group) to the mean input.

    Given what rounding took from the weights, this is the bias correction of Nagel et al. (2019).
    """
    by_group = mean.reshape(-1, weight.shape[1])
    return (weight * by_group.repeat(len(weight) // len(by_group), axis=0)).sum(1)
