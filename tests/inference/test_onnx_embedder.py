import numpy as np
import pytest

from oneflow_face.errors import UserError
from oneflow_face.inference.model import open_model

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

RED = np.broadcast_to(np.array([255, 0, 0], np.uint8), (5, 16, 16, 3))


def mean_colour_model(path, shape=("n", 3, 16, 16), names=("a", "b"), metadata=None):
    """A model whose embedding is the colour that it was fed."""
    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [
            helper.make_node("GlobalAveragePool", ["input.1"], ["mean"], names[0]),
            helper.make_node("Flatten", ["mean"], ["683"], names[1]),
        ],
        "mean",
        [helper.make_tensor_value_info("input.1", real, shape)],
        [helper.make_tensor_value_info("683", real, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


@pytest.mark.parametrize(
    ("options", "fed"),
    [
        ({}, [1, -1, -1]),
        ({"shape": (2, 3, 16, 16)}, [1, -1, -1]),
        ({"names": ("_minusscalar0", "_mulscalar0")}, [255, 0, 0]),
        ({"metadata": {"input_mean": "0", "input_std": "255", "colour_order": "BGR"}}, [0, 0, 1]),
    ],
    ids=["usual", "fixed batch", "scales by itself", "metadata"],
)
def test_a_file_is_fed_as_it_expects(tmp_path, options, fed):
    model = open_model(mean_colour_model(tmp_path, **options))
    assert (model.image_size, model.embedding_size) == (16, 3)
    np.testing.assert_allclose(model.embed(RED), [fed] * 5, rtol=1e-5)
    assert model.embed(RED[:0]).shape == (0, 3)


def test_a_model_without_a_fixed_image_size_is_refused(tmp_path):
    with pytest.raises(UserError, match="Give a recognition model"):
        open_model(mean_colour_model(tmp_path, shape=(1, 3, "h", "w")))


def test_a_file_that_is_not_onnx_is_named(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs")
    with pytest.raises(UserError, match=r"cannot load .*model\.onnx"):
        open_model(tmp_path / "model.onnx")
