"""ONNX graphs with SCRFD's inputs and outputs, whose answers can be worked out by hand."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_scrfd(path, layers, size=None, batched=False, fixed_inside=False):
    """`layers[kind][stride]` is the (weight, bias) that turns a cell's mean colour into outputs.

    With `fixed_inside` the graph holds its own size, as a simplified export does.
    """
    nodes, tensors, outputs = [], {}, []
    for kind, (width, by_stride) in enumerate(zip((1, 4, 10), layers, strict=False)):
        for stride, (weight, bias) in by_stride.items():
            name = f"{kind}_{stride}"
            rows = size**2 // stride**2 * len(bias) // width if fixed_inside else -1
            shape = [1] * batched + [rows, width]
            tensors[f"w{name}"] = np.float32(weight).reshape(-1, 3, 1, 1)
            tensors[f"b{name}"], tensors[f"s{name}"] = np.float32(bias), np.int64(shape)
            window = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
            nodes += [
                helper.make_node("AveragePool", ["input.1"], [f"p{name}"], **window),
                helper.make_node("Conv", [f"p{name}", f"w{name}", f"b{name}"], [f"c{name}"]),
                helper.make_node("Transpose", [f"c{name}"], [f"t{name}"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"t{name}", f"s{name}"], [name]),
            ]
            declared = [1] * batched + [None, width]
            outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, declared))
    shape = [1, 3, size or "height", size or "width"]
    graph = helper.make_graph(
        nodes,
        "scrfd",
        [helper.make_tensor_value_info("input.1", TensorProto.FLOAT, shape)],
        outputs,
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    opsets = [helper.make_opsetid("", 11)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=6), path)
    return path


def random_layers(strides, anchors):
    """Scores about a half, boxes of a few strides, and any landmarks."""
    random = np.random.default_rng(0)
    return [
        {
            stride: (
                random.normal(0, spread, (anchors * width, 3)),
                random.normal(middle, spread, anchors * width),
            )
            for stride in strides
        }
        for width, middle, spread in ((1, 0.3, 0.1), (4, 2, 0.2), (10, 0, 1))
    ]
