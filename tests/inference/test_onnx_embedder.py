import numpy as np
import pytest

from oneflow_face.errors import UserError
from oneflow_face.inference.model import open_model
from oneflow_face.weights.source import ModelSource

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
    model = open_model(ModelSource(mean_colour_model(tmp_path, **options)))
    assert (model.image_size, model.embedding_size) == (16, 3)
    np.testing.assert_allclose(model.embed(RED), [fed] * 5, rtol=1e-5)
    assert model.embed(RED[:0]).shape == (0, 3)


def test_a_model_without_a_fixed_image_size_is_refused(tmp_path):
    with pytest.raises(UserError, match="`export` and --image-size"):
        open_model(ModelSource(mean_colour_model(tmp_path, shape=(1, 3, "h", "w"))))


@pytest.mark.parametrize("shape", [(1, 3, 16, 12), (1, 1, 16, 16), (1, 3, 3, 3), (1, "c", 16, 16)])
def test_an_input_that_is_no_square_of_three_colours_is_refused(tmp_path, shape):
    with pytest.raises(UserError, match="Give a recognition model"):
        open_model(ModelSource(mean_colour_model(tmp_path, shape=shape)))


@pytest.mark.parametrize(
    ("mean", "std"), [("0.485,0.456,0.406", "0.2"), ("0", "0"), ("nan", "1"), ("127.5", "")]
)
def test_a_stated_scaling_that_cannot_be_read_is_not_replaced_by_a_guess(tmp_path, mean, std):
    path = mean_colour_model(tmp_path, metadata={"input_mean": mean, "input_std": std})
    with pytest.raises(UserError, match="--input-mean and --input-std"):
        open_model(ModelSource(path))


def test_a_file_that_is_not_onnx_is_named(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs")
    with pytest.raises(UserError, match=r"cannot load .*model\.onnx"):
        open_model(ModelSource(tmp_path / "model.onnx"))


def changed(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)
    return path


def test_bgr_is_for_files_that_do_not_say_their_colours(tmp_path):
    found = open_model(ModelSource(mean_colour_model(tmp_path), bgr=True)).embed(RED)
    np.testing.assert_allclose(found, [[-1, -1, 1]] * 5, rtol=1e-5)
    with pytest.raises(UserError, match="Leave out --bgr"):
        open_model(
            ModelSource(mean_colour_model(tmp_path, metadata={"colour_order": "RGB"}), bgr=True)
        )


@pytest.mark.parametrize("mean", [127.5, 0.5])
def test_a_graph_that_scales_under_other_names_is_not_scaled_twice(tmp_path, mean):
    def scale(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(mean), "m"))
        graph.node[0].input[0] = "scaled"
        graph.node.insert(0, onnx.helper.make_node("Div", ["centred", "m"], ["scaled"], "/Div"))
        graph.node.insert(0, onnx.helper.make_node("Sub", ["input.1", "m"], ["centred"], "/Sub"))

    found = open_model(ModelSource(changed(mean_colour_model(tmp_path), scale))).embed(RED)
    np.testing.assert_allclose(found, [[1, -1, -1]] * 5, rtol=1e-5)


def test_a_batch_that_only_looks_free_goes_one_image_at_a_time(tmp_path, capfd):
    def reshape(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 3]), "shape"))
        graph.node[1].CopyFrom(onnx.helper.make_node("Reshape", ["mean", "shape"], ["683"]))

    model = open_model(ModelSource(changed(mean_colour_model(tmp_path), reshape)))
    found = model.embed(np.stack([RED[0], RED[0, ..., ::-1]]))
    np.testing.assert_allclose(found, [[1, -1, -1], [-1, -1, 1]], rtol=1e-5)
    assert "onnxruntime" not in capfd.readouterr().err


def test_a_detector_is_not_taken_for_a_recognition_model(shared_data):
    with pytest.raises(UserError, match="first of the 12 outputs"):
        open_model(ModelSource(shared_data / "models" / "yunet_s_640_640.onnx"))


def ending_in(path, nodes, batch="n", outputs=("out",), **constants):
    """The mean colour model, whose embedding `e` goes through (operator, inputs, output) nodes."""

    def extend(graph):
        graph.node[1].output[0] = "e"
        graph.node.extend(
            onnx.helper.make_node(op, ins.split(), out.split()) for op, ins, out in nodes
        )
        for name, value in constants.items():
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        del graph.output[:]
        for name in outputs:
            graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))

    return changed(mean_colour_model(path, shape=(batch, 3, 16, 16)), extend)


COLOURS = np.random.default_rng(0).integers(0, 256, (7, 1, 1, 3), np.uint8)
TRANSPOSED = ("Transpose", "e", "t")


@pytest.mark.parametrize("batch", ["n", 1, 2, 3, 4])
@pytest.mark.parametrize("shape", [(3, -1), (-1,), (1, 3, -1)])
def test_embeddings_in_columns_come_out_as_rows(tmp_path, batch, shape):
    nodes = [TRANSPOSED, ("Reshape", "t shape", "out")]
    model = open_model(ModelSource(ending_in(tmp_path, nodes, batch, shape=np.array(shape))))
    found = model.embed(np.broadcast_to(COLOURS, (7, 16, 16, 3)))
    np.testing.assert_allclose(found, COLOURS[:, 0, 0] / 127.5 - 1, atol=1e-5)


@pytest.mark.parametrize("batch", ["n", 2])
@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Mul", "e zero", "out")], "only zeros"),
        ([("Pow", "e zero", "out")], "the same embedding"),
        ([("Div", "e zero", "out")], "not finite"),
        ([TRANSPOSED, ("MatMul", "t e", "g"), ("MatMul", "e g", "out")], "other images of its"),
        ([("ReduceMean", "e", "m"), ("Mul", "e m", "out")], "other images of its"),
    ],
)
def test_an_output_that_is_no_embedding_of_its_image_is_refused(tmp_path, batch, nodes, message):
    with pytest.raises(UserError, match=message):
        open_model(ModelSource(ending_in(tmp_path, nodes, batch, zero=np.float32(0))))


def test_a_model_that_is_quantised_dynamically_embeds_an_image_alike_in_any_batch(tmp_path):
    nodes = [
        ("DynamicQuantizeLinear", "e", "q step zero"),
        ("DequantizeLinear", "q step zero", "out"),
    ]
    model, pixels = (
        open_model(ModelSource(ending_in(tmp_path, nodes))),
        np.broadcast_to(COLOURS, (7, 16, 16, 3)),
    )
    assert np.array_equal(model.embed(pixels)[3:4], model.embed(pixels[3:4]))


def test_of_two_outputs_that_could_be_the_embedding_none_is_guessed(tmp_path):
    constants = {"head": np.ones((3, 9), np.float32), "two": np.float32(2)}
    nodes = [("MatMul", "e head", "logits"), ("Mul", "e two", "embedding")]
    with pytest.raises(UserError, match=r"'logits' and 'e' of .* could each be"):
        open_model(ModelSource(ending_in(tmp_path, nodes, outputs=("logits", "e"), **constants)))
    for outputs in (("embedding", "logits"), ("e", "embedding")):
        assert (
            open_model(
                ModelSource(ending_in(tmp_path, nodes, outputs=outputs, **constants))
            ).embedding_size
            == 3
        )
