"""A ResNet's weights, read back from ONNX.

Exporters fold BatchNorms and number the tensors, so names say nothing. The graph is walked from its
output, as each value has one producer, and every node on the way must be one that our ResNet has.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.folded import folded_norm
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights
from oneflow_face.weights.foreign.ir_keys import subsampling_shortcut
from oneflow_face.weights.foreign.onnx_graph import Graph, attributes
from oneflow_face.weights.foreign.onnx_input import input_scaling, takes_bgr
from oneflow_face.weights.foreign.state_dict import for_rgb, identify
from oneflow_face.weights.source import ModelSource

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_LENGTH = ("Expand", "Clip", "Max", "Sqrt", "Pow", "Abs", "ReduceSum", "ReduceL2")


class _MismatchError(Exception):
    """The graph has something that our ResNet does not. The message says what."""


def read_onnx_resnet(source: ModelSource) -> tuple[ModelSpec, Weights]:
    graph = Graph(source.path)
    try:
        walk = _Walk(graph)
        weights = walk.resnet()
        size = _image_size(graph)
        factor, shift, scaled = graph.own_scaling()
        if graph.source(walk.value) != scaled:
            raise walk.mismatch("the input")
        # The first convolution sees factor * (x - mean) / std + shift.
        mean, std = input_scaling(graph)
        means, stds = mean - shift * std / factor, std / factor
        if np.ptp(means) > 1e-3:
            raise _MismatchError("it subtracts another mean from each colour")
    except _MismatchError as error:
        raise UserError(
            f"{source.path} is not an ArcFace or IR ResNet ({error}), and only those are read back "
            "from ONNX. `eval` and `embed` run the file as it is, and teacher=FILE distils it into "
            "any network."
        ) from None
    input_mean, input_std = round(float(means[0]), 3) + 0.0, round(float(stds[0]), 3)
    weights["conv1.weight"] = weights["conv1.weight"] * (input_std / stds)[:, None, None]
    known = {"bn_eps": walk.eps, "embedding_bn_eps": walk.eps, "input_std": input_std}
    if input_mean != INPUT_MEAN:
        known["input_mean"] = input_mean
    spec, weights = identify(weights, source, **known)
    if takes_bgr(source, graph.metadata):
        weights = for_rgb(spec, weights)
    return replace(spec, image_size=size), weights


def _image_size(graph: Graph) -> int:
    sides = [side.dim_value for side in graph.inputs[0].type.tensor_type.shape.dim[1:]]
    if len(sides) != 3 or not sides[1] == sides[2] > 0:
        raise _MismatchError("its input is not a square of fixed size")
    return int(sides[1])


class _Walk:
    """A walk from the output. Each method steps back over some layers and returns their weights."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.value = graph.model.graph.output[0].name
        norms = (node for node in graph.model.graph.node if node.op_type == "BatchNormalization")
        self.eps = next(map(_epsilon, norms), 1e-5)

    def resnet(self) -> Weights:
        weights = self._end()
        blocks = []
        while self._is("Add"):
            blocks.append(self._block())
        if not blocks:
            raise self.mismatch("a block's Add")
        weights |= self._activation() | self._normed_conv("conv1", "bn1", 3, (1,))[0]
        stage = index = 0
        for block in reversed(blocks):
            stage, index = (stage + 1, 0) if "downsample.0.weight" in block else (stage, index + 1)
            weights |= {f"layer{stage}.{index}.{key}": array for key, array in block.items()}
        if stage != 4 or "downsample.0.weight" not in blocks[-1]:
            raise _MismatchError("it does not have four stages that each start by halving")
        return weights

    def mismatch(self, wanted: str) -> _MismatchError:
        node = self._graph.producer(self.value)
        found = f"{node.op_type} {node.name}".strip() if node else "the input"
        return _MismatchError(f"it has {found} in place of {wanted}")

    def _is(self, *kinds: str) -> bool:
        node = self._graph.producer(self.value)
        return node is not None and node.op_type in kinds

    def _take(self, *kinds: str) -> tuple[Any, list[np.ndarray]]:
        """Step back over one node of these kinds, and return it and its constant inputs."""
        if not self._is(*kinds):
            raise self.mismatch(" or ".join(kinds))
        node = self._graph.producer(self.value)
        constant = [name for name in node.input if name and self._graph.is_constant(name)]
        varying = [name for name in node.input if not self._graph.is_constant(name)]
        if len(varying) != 1:
            raise self.mismatch(f"{node.op_type} with constant weights")
        (self.value,) = varying
        return node, [self._graph.constant(name).astype(np.float32) for name in constant]

    def _skip(self, *kinds: str) -> None:
        while self._is(*kinds):
            self.value = self._graph.producer(self.value).input[0]

    def _end(self) -> Weights:
        self._skip("LpNormalization")
        if self._is("Div"):  # By its own length, as AdaFace's network ends.
            embedding, self.value = self._graph.producer(self.value).input
            self._skip(*_LENGTH)
            if self._graph.source(self.value) != self._graph.source(embedding):
                raise self.mismatch("the embedding's length")
        self._skip(*_RESHAPES)
        norm = self._norm()
        self._skip(*_RESHAPES)
        matrix, bias = self._linear()
        weights = {"fc.weight": matrix, "fc.bias": bias if norm else 0 * bias}
        weights |= self._named("features", norm, bias)
        self._skip(*_RESHAPES)
        end = self.value
        norm = self._norm()
        if not self._is("Conv"):
            return weights | self._named("bn2", norm, np.zeros(512))
        self.value = end
        return weights | self._normed_conv("gdc", "bn2", None, (1,))[0]

    def _linear(self) -> tuple[np.ndarray, np.ndarray]:
        added = self._take("Add")[1][0].ravel() if self._is("Add") else np.zeros(1, np.float32)
        node, (matrix, *bias) = self._take("Gemm", "MatMul")
        options = attributes(node)
        matrix = (matrix if options.get("transB") else matrix.T) * options.get("alpha", 1)
        added = added + (bias[0].ravel() * options.get("beta", 1) if bias else 0)
        return matrix, np.broadcast_to(added, len(matrix))

    def _block(self) -> Weights:
        # A shortcut ends in anything but a 3x3 convolution.
        shortcut, self.value = sorted(self._graph.producer(self.value).input, key=self._kernel)
        weights, stride = self._normed_conv("conv2", "bn3", 3, (1, 2))
        weights |= self._activation() | self._normed_conv("conv1", "bn2", 3, (1,))[0]
        if not (norm := self._norm()):
            raise self.mismatch("the BatchNormalization that starts a block")
        weights |= self._named("bn1", norm, np.zeros(0))
        start, self.value = self.value, shortcut
        if self._is("MaxPool"):  # Of one pixel, which is how IR networks subsample.
            node, _ = self._take("MaxPool")
            if _check_window(node, attributes(node)["kernel_shape"], 1, (stride,)) == 2:
                weights |= subsampling_shortcut("downsample", len(norm["bias"]), self.eps)
        elif stride == 2:
            weights |= self._normed_conv("downsample.0", "downsample.1", 1, (2,))[0]
        if self._graph.source(self.value) != self._graph.source(start):
            raise self.mismatch("a block's input")
        return weights

    def _kernel(self, value: str) -> int:
        node = self._graph.producer(value)
        if node is not None and node.op_type == "BatchNormalization":
            node = self._graph.producer(node.input[0])
        if node is None or node.op_type != "Conv" or not self._graph.is_constant(node.input[1]):
            return 0
        return self._graph.constant(node.input[1]).shape[-1]

    def _activation(self) -> Weights:
        _, slopes = self._take("PRelu", "Relu")
        return {"prelu.weight": slopes[0].ravel()} if slopes else {}

    def _normed_conv(
        self, conv: str, name: str, kernel: int | None, strides: tuple[int, ...]
    ) -> tuple[Weights, int]:
        """Read a convolution, its BatchNorm and its stride. No `kernel` means global depthwise."""
        norm = self._norm()
        node, (filters, *given) = self._take("Conv")
        stride = _check_window(node, filters.shape[2:], kernel, strides)
        if attributes(node).get("group", 1) != (1 if kernel else len(filters)):
            raise _MismatchError(f"Conv {node.name} has other groups")
        bias = given[0] if given else np.zeros(len(filters), np.float32)
        if norm:
            norm["running_mean"] = norm["running_mean"] - bias
        return {f"{conv}.weight": filters} | self._named(name, norm, bias), stride

    def _norm(self) -> Weights:
        """Read a BatchNorm's weights, which are empty if the exporter folded it."""
        if not self._is("BatchNormalization"):
            return {}
        node, (gain, shift, mean, variance) = self._take("BatchNormalization")
        # A spec has one epsilon, and only its sum with the variance matters.
        variance = variance + np.float32(_epsilon(node) - self.eps)
        return {"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}

    def _named(self, name: str, norm: Weights, folded_shift: np.ndarray) -> Weights:
        named = {f"{name}.{field}": array for field, array in norm.items()}
        return named or folded_norm(name, folded_shift, self.eps)


def _epsilon(norm: Any) -> float:
    """Return a BatchNorm's epsilon as it was typed, before float32 rounded it."""
    return float(f"{attributes(norm).get('epsilon', 1e-5):.6g}")


def _check_window(node: Any, shape: Any, kernel: int | None, strides: tuple[int, ...]) -> int:
    """Check that a window is square, dense and padded as ours are, and return its stride."""
    options = attributes(node)
    stride = options.get("strides", [1])[0]
    expected = {
        "kernel": ({kernel or shape[0]}, shape),
        "stride": ({stride} & {*strides}, options.get("strides", [1])),
        "padding": ({(kernel or 0) // 2}, options.get("pads", [0])),
        "dilation": ({1}, options.get("dilations", [1])),
        "auto_pad": ({False}, [options.get("auto_pad", b"").startswith(b"SAME")]),
    }
    for name, (wanted, found) in expected.items():
        if set(found) != wanted:
            raise _MismatchError(f"{node.op_type} {node.name} has another {name}")
    return int(stride)
