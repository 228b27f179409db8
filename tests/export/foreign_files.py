"""One small network in the ONNX files that other programs write, and its float64 reference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import nn

from tests.weights.foreign.makers import FACES

SIZE = FACES.shape[1]
IMAGENET = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])
_RANDOM = np.random.default_rng(0)
_FILTERS, _LINEAR = _RANDOM.normal(size=(32, 3, 4, 4)), _RANDOM.normal(size=(32, 16))
TO_PLANES = ("Transpose", None, {"perm": (0, 3, 1, 2)})
TO_FLOAT = ("Cast", None, {"to": onnx.TensorProto.FLOAT})


def reference(scaled):
    """Embed scaled images (n, height, width, 3): a strided convolution, ReLU, mean and linear."""
    side = scaled.shape[1] // 4
    patches = np.float64(scaled).reshape(-1, side, 4, side, 4, 3)
    return np.einsum("nyaxbc,ocab->nyxo", patches, _FILTERS).clip(0).mean((1, 2)) @ _LINEAR


def write(path, opening=(), shape=("n", 3, SIZE, SIZE), dtype=np.float32, metadata=None):
    """`opening` lists the nodes before the network, as (operator, constant, attributes)."""
    real = np.float32 if dtype == np.uint8 else dtype
    steps = [*opening, ("Conv", _FILTERS, {"strides": (4, 4)}), ("Relu",), ("GlobalAveragePool",)]
    steps += [("Flatten",), ("MatMul", _LINEAR)]
    nodes, constants = [], []
    for number, step in enumerate(steps):
        operator, constant, attributes = (*step, *(None, {})[len(step) - 1 :])
        inputs = [f"value{number}"]
        if constant is not None:
            array = np.asarray(constant, np.int64 if operator == "Gather" else real)
            constants.append(numpy_helper.from_array(array, f"constant{number}"))
            inputs.append(f"constant{number}")
        outputs = [f"value{number + 1}"]
        nodes.append(helper.make_node(operator, inputs, outputs, f"node{number}", **attributes))
    ends = [("value0", dtype, shape), (outputs[0], real, (shape[0], 16))]
    first, last = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), sides)
        for name, kind, sides in ends
    )
    graph = helper.make_graph(nodes, "foreign", [first], [last], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def pooled(embedding_size, image_size):
    """A user's network whose weights fit every image size."""
    layers = [nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, embedding_size))


def flattened(embedding_size, image_size):
    """A user's network whose weights fit 16 neighbouring image sizes."""
    width = 2 * (-(-image_size // 16)) ** 2
    return nn.Sequential(nn.Conv2d(3, 2, 1, 16), nn.Flatten(), nn.Linear(width, embedding_size))
