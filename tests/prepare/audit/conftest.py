"""Pictures whose hues say who it is and whose greys differ by shot, and a model that reads hues."""

import numpy as np
import pytest
from PIL import Image

SIZE = 56


def _picture(person, shot):
    own, chance = np.random.default_rng([1, person]), np.random.default_rng([2, person, shot])
    hues = 20 * (own.normal(size=(14, 14, 3)) + 0.6 * chance.normal(size=(14, 14, 3)))
    cells = 128 + hues - hues @ [[0.299], [0.587], [0.114]] + 30 * chance.normal(size=(14, 14, 1))
    small = Image.fromarray(cells.clip(0, 255).astype(np.uint8))
    return small.resize((SIZE, SIZE), Image.Resampling.NEAREST)


@pytest.fixture(scope="session")
def save():
    def save(path, person, shot):
        path.parent.mkdir(parents=True, exist_ok=True)
        _picture(person, shot).save(path)
        return path

    return save


@pytest.fixture(scope="session")
def hue_model(tmp_path_factory):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make, tensor = onnx.helper, onnx.numpy_helper.from_array
    weights = np.float32([[1, -1, 0], [0.5, 0.5, -1]])[..., None, None] * np.ones((4, 4), "f4") / 16
    graph = make.make_graph(
        [
            make.make_node("Conv", ["x", "w", "b"], ["hues"], strides=[4, 4]),
            make.make_node("Flatten", ["hues"], ["y"]),
        ],
        "hues",
        [make.make_tensor_value_info("x", 1, ["n", 3, SIZE, SIZE])],
        [make.make_tensor_value_info("y", 1, ["n", 392])],
        [tensor(weights, "w"), tensor(np.float32([0.02, 0.02]), "b")],
    )
    path = tmp_path_factory.mktemp("model") / "hues.onnx"
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8), path)
    return path
