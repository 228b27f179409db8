import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from oneflow_face.errors import JobError, UserError
from oneflow_face.export.model import _WRITERS, export_model
from oneflow_face.inference.model import open_model
from oneflow_face.models.spec import ModelSpec
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.weights.foreign.oneflow_folder import write_oneflow_folder
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.source import ModelSource
from tests.models.trained import distance, embed, images, scaled, trained_weights

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TINY = ModelSpec("y1", 128, net_blocks=(1, 1, 1, 1), image_size=32)
FOREIGN = {"bn_eps": 0.02, "embedding_bn_eps": 0.05, "input_std": 128.0, "activation": "relu"}


def saved(folder, spec=TINY, weights=None):
    weights = weights or trained_weights(spec)
    save_model(folder / "model.safetensors", spec, weights)
    return weights


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        (TINY, 0),
        (ModelSpec("mbf", 16, "E", image_size=32, dropout=0.4), 0),
        (ModelSpec("r18", 16, image_size=32, **FOREIGN), 8),
        (ModelSpec("r18", 16, "GDC", image_size=32), 8),
    ],
)
def test_onnx_gives_the_same_embeddings_at_any_batch_size(tmp_path, spec, kept):
    weights = saved(tmp_path, spec)
    export_model(ModelSource(tmp_path), tmp_path / "out.onnx")
    model = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node].count("BatchNormalization") == kept
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    assert session.get_outputs()[0].shape == ["batch", spec.embedding_size]
    for pixels in (images(32, 1), images(32, 5)):
        (found,) = session.run(None, {"data": scaled(pixels).numpy()})
        assert distance(found, embed(spec, weights, pixels)) < 1e-5


def test_the_command_zeroes_denormals_and_records_the_input(tmp_path, program):
    weights = trained_weights(TINY)
    convolutions = [array.reshape(-1)[::3] for array in weights.values() if array.ndim == 4]
    for third in convolutions:
        third[:] = 1e-40
    saved(tmp_path, TINY, weights)
    out = tmp_path / "new" / "out.onnx"
    result = json.loads(program("export", tmp_path, out, "--json").stdout)
    assert result["denormals_zeroed"] == sum(map(len, convolutions))
    model = onnx.load(out)
    for array in map(onnx.numpy_helper.to_array, model.graph.initializer):
        assert (np.abs(array[array != 0]) >= np.finfo(np.float32).tiny).all()
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    wanted = {
        "image_size": "32",
        "colour_order": "RGB",
        "input_mean": "127.5",
        "input_std": "127.5",
    }
    assert metadata.items() >= wanted.items()

    assert inspect(out, verify=True)["verified"]
    again = out.with_name("again.onnx")
    onnx.save(onnx.load(out), again, save_as_external_data=True, location="again.data")
    assert inspect(again, verify=True)["verified"]
    with pytest.raises(UserError, match="would replace the input"):
        export_model(
            ModelSource(again),
            again.with_suffix(".data"),
            file_format="safetensors",
            overwrite=True,
        )
    with again.with_suffix(".data").open("r+b") as external:
        external.write(bytes(64))
    with pytest.raises(UserError, match="changed since its export"):
        inspect(again, verify=True)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data)).raw_data
    out.write_bytes(out.read_bytes().replace(largest, bytes(4096) + largest[4096:]))
    with pytest.raises(UserError, match="changed since its export"):
        inspect(out, verify=True)


def test_an_export_that_differs_fails_and_keeps_the_old_file(tmp_path, monkeypatch):
    saved(tmp_path)
    (tmp_path / "out.onnx").write_text("old")
    monkeypatch.setattr("oneflow_face.export.onnx_file._NEGLIGIBLE", 0.05)
    with pytest.raises(JobError, match="differ"):
        export_model(ModelSource(tmp_path), tmp_path / "out.onnx", overwrite=True)
    assert (tmp_path / "out.onnx").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_arcface_torch_gets_the_same_function_in_its_own_constants(tmp_path):
    spec = ModelSpec("mbf", 16, **FOREIGN)
    weights = saved(tmp_path, spec)
    export_model(ModelSource(tmp_path), tmp_path / "model.pt")
    state = {key: t.numpy() for key, t in torch.load(tmp_path / "model.pt").items()}
    found = embed(ModelSpec("mbf", 16), state, images(112, 1))
    assert distance(found, embed(spec, weights, images(112, 1))) < 1e-5


@pytest.mark.parametrize("file_format", ["oneflow", "safetensors"])
def test_an_earlier_export_is_replaced_only_when_asked(tmp_path, file_format):
    saved(tmp_path)
    export_model(ModelSource(tmp_path), tmp_path / "out", file_format=file_format)
    spec = replace(TINY, embedding_size=8, **FOREIGN)
    weights = saved(tmp_path, spec)
    with pytest.raises(UserError, match="--overwrite"):
        export_model(ModelSource(tmp_path), tmp_path / "out", file_format=file_format)
    export_model(ModelSource(tmp_path), tmp_path / "out", file_format=file_format, overwrite=True)
    found = open_model(ModelSource(tmp_path / "out")).embed(images(32))
    assert distance(found, embed(spec, weights, images(32))) < 1e-5
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("out", "file_format", "message"),
    [
        ("out.bin", None, "does not show its format"),
        ("out", "tflite", "tflite is unknown"),
        ("out.onnx", "oneflow", "named like onnx"),
        ("out.pt", None, "arcface_torch has no y1"),
        ("model.safetensors", None, "would replace the input"),
        (".", "oneflow", "did not write"),
        (".", "onnx", "is a folder"),
    ],
)
def test_impossible_exports_change_nothing(tmp_path, out, file_format, message):
    saved(tmp_path)
    model = tmp_path / "model.safetensors"
    with pytest.raises(UserError, match=message):
        export_model(ModelSource(model), tmp_path / out, file_format=file_format, overwrite=True)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_the_check_holds_for_embeddings_of_any_length(tmp_path, monkeypatch, scale):
    weights = trained_weights(TINY)
    for key in ("features.layers.3.weight", "features.layers.3.bias"):
        weights[key] = weights[key] * np.float32(scale)
    saved(tmp_path, TINY, weights)
    assert export_model(ModelSource(tmp_path), tmp_path / "out.safetensors")["difference"] < 1e-5
    wrong = weights | {"conv_sep.layers.1.bias": weights["conv_sep.layers.1.bias"] + 1}
    monkeypatch.setitem(_WRITERS, "oneflow", lambda path, *_: write_oneflow_folder(path, wrong))
    with pytest.raises(JobError, match="differ"):
        export_model(ModelSource(tmp_path), tmp_path / "folder", file_format="oneflow")


def test_a_model_that_ignores_its_input_is_not_called_checked(tmp_path):
    saved(tmp_path, TINY, trained_weights(TINY) | {"conv_sep.layers.1.weight": np.zeros(512, "f4")})
    with pytest.raises(UserError, match="same embedding for different images"):
        export_model(ModelSource(tmp_path), tmp_path / "out.safetensors")


def test_diverged_weights_are_not_exported(tmp_path):
    saved(tmp_path, TINY, trained_weights(TINY) | {"conv_sep.layers.1.bias": np.full(512, np.nan)})
    with pytest.raises(UserError, match=r"conv_sep\.layers\.1\.bias holds NaN"):
        export_model(ModelSource(tmp_path), tmp_path / "out.onnx")
