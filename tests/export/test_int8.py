import json

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from torch import nn

from oneflow_face.cli.commands.export import _describe_int8, command
from oneflow_face.data.datasets.open import find_source
from oneflow_face.errors import JobError, UserError
from oneflow_face.export.model import export_model
from oneflow_face.inference.embed import unit
from oneflow_face.inference.model import open_model
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import ModelSpec
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.source import ModelSource
from tests.weights.foreign.makers import FACES, PROBES, as_trained, planes

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faces")
    for number, face in enumerate(FACES):
        Image.fromarray(face).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A bottleneck whose channels differ a thousandfold in range, exported for one image."""
    layers = [nn.Conv2d(3, 32, 3, 2), nn.PReLU(32), nn.Conv2d(32, 64, 1), nn.PReLU(64)]
    layers += [nn.Conv2d(64, 64, 3, groups=64), nn.PReLU(64), nn.Conv2d(64, 32, 1), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(800, 64), nn.BatchNorm1d(64))
    with torch.no_grad():
        for tensor in as_trained(network).parameters():
            tensor *= 20 if tensor.ndim > 1 else 1
        gains = torch.logspace(0, -3, 64)[:, None, None, None]
        network[2].weight *= gains
        network[2].bias *= gains.ravel()
        network[4].weight /= gains
        network.train()(planes(FACES, bgr=True))
    path = tmp_path_factory.mktemp("uneven") / "fp32.onnx"
    torch.onnx.export(network.eval(), (planes(FACES[:1]),), path, dynamo=False, opset_version=11)
    return path


def cosine(first, second):
    return (unit(first.embed(PROBES)) * unit(second.embed(PROBES))).sum(1).min()


def test_uneven_channels_survive_and_the_file_records_its_colours(tmp_path, uneven, faces):
    out = tmp_path / "int8.onnx"
    facts = export_model(
        ModelSource(uneven, bgr=True), out, calibration=find_source(faces, labelled=False)
    )["int8"]
    assert cosine(open_model(ModelSource(out)), open_model(ModelSource(uneven, bgr=True))) > 0.99
    assert facts["bytes"] == out.stat().st_size < uneven.stat().st_size / 2
    assert (facts["calibration_images"], facts["held_out_images"]) == (21, 11)
    assert inspect(out, verify=True)["metadata"]["quantisation"] == "int8"
    with pytest.raises(UserError, match="quantised already"):
        export_model(
            ModelSource(out),
            tmp_path / "again.onnx",
            calibration=find_source(faces, labelled=False),
        )


def test_a_bad_result_is_refused_and_replaces_nothing(tmp_path, uneven, faces, monkeypatch):
    monkeypatch.setattr("oneflow_face.export.int8.equalise_channels", lambda *_: None)
    out = tmp_path / "int8.onnx"
    out.write_text("mine")
    with pytest.raises(JobError, match="agrees badly"):
        export_model(
            ModelSource(uneven, bgr=True),
            out,
            calibration=find_source(faces, labelled=False),
            overwrite=True,
        )
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "mine")


def test_copies_of_one_image_do_not_calibrate(tmp_path, uneven):
    for number in range(20):
        Image.fromarray(np.zeros_like(FACES[0])).save(tmp_path / f"{number}.png")
    with pytest.raises(UserError, match="1 different images"):
        export_model(
            ModelSource(uneven),
            tmp_path / "out.onnx",
            calibration=find_source(tmp_path, labelled=False),
        )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.onnx", ["--int8"], "Add --calibration"),
        ("out.onnx", ["--calibration", "faces"], "only for --int8"),
        ("out.onnx", ["--whole-images"], "for the images of --calibration"),
        ("out.pt", ["--int8", "--calibration", "faces"], "--int8 writes ONNX"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, monkeypatch, name, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faces").mkdir()
    Image.new("RGB", (8, 8)).save("faces/1.png")
    app = typer.Typer()
    app.command()(command)
    with pytest.raises(UserError, match=message):
        app(["model.pt", name, *options], standalone_mode=False)


def test_a_slower_file_is_called_slower():
    facts = dict.fromkeys(
        ("bytes", "fp32_bytes", "mean_cosine", "min_cosine", "held_out_images"), 1
    )
    assert "slower, at 0.50" in _describe_int8(facts | {"latency_ms": 4, "fp32_latency_ms": 2})


@pytest.mark.slow
def test_the_command_quantises_a_mobilefacenet(tmp_path, faces, program):
    spec = ModelSpec("y1", 64, net_blocks=(1, 1, 1, 1), image_size=16)
    weights = {k: t.numpy() for k, t in as_trained(build_backbone(spec)).state_dict().items()}
    save_model(tmp_path / "model.safetensors", spec, weights)
    out = tmp_path / "phone" / "int8.onnx"
    done = program("export", tmp_path, out, "--int8", "--calibration", faces, "--json")
    facts = json.loads(done.stdout)["int8"]
    assert facts["bytes"] < facts["fp32_bytes"] / 2
    assert cosine(open_model(ModelSource(out)), open_model(ModelSource(tmp_path))) > 0.98
    assert list(out.parent.iterdir()) == [out]
