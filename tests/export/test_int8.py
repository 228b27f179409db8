import json
from collections import Counter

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

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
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


def saved(network, path, example=None, **options):
    example = planes(FACES[:1]) if example is None else example
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": 13} | options
    torch.onnx.export(network.eval(), (example,), path, dynamo=False, **options)
    return path


def quantised(path, faces):
    """Return the result's facts, and its least cosine to the fp32 file on other images."""
    out = path.with_name("int8.onnx")
    facts = export_model(ModelSource(path), out, calibration=find_source(faces, labelled=False))
    onnx.checker.check_model(out, full_check=True)
    return facts["int8"], cosine(open_model(ModelSource(out)), open_model(ModelSource(path)))


def kernels(folder):
    """Count the operators that onnxruntime runs the int8 file with."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "run.onnx")
    onnxruntime.InferenceSession(folder / "int8.onnx", options)
    return Counter(node.op_type for node in onnx.load(folder / "run.onnx").graph.node)


def convolutions(*middle, width=64):
    """A stem, the given layers, and a linear layer with most of the weights."""
    return nn.Sequential(nn.Conv2d(3, width, 4, 4), *middle, nn.Flatten(), nn.LazyLinear(64))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ready(network):
    network(planes(FACES[:1]))  # This sizes the lazy layers.
    return network


class Offset(nn.Module):
    """A convolution whose numbers lie so far from zero that 8 bits lose the image."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return self.layer(x + 300) - self.layer.weight.sum((1, 2, 3))[:, None, None].detach() * 300


class Tokens(nn.Module):
    """A transformer's MLP, in which one channel is a hundred times as wide as the others."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64, bias=False)
        with torch.no_grad():
            self.up.weight[0] *= 100
            self.down.weight[:, 0] /= 100

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x.flatten(2).transpose(1, 2))))


class Pixels(nn.Module):
    def forward(self, x):
        return (x.float().permute(0, 3, 1, 2) - 127.5) / 127.5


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


def test_what_relu6_cuts_off_takes_none_of_the_range(tmp_path, faces):
    layer = nn.Conv2d(64, 64, 1)
    with torch.no_grad():
        layer.bias[0] = -200
    network = ready(convolutions(layer, nn.ReLU6(), nn.Conv2d(64, 64, 1, groups=2)))
    facts, least = quantised(saved(network, tmp_path / "fp32.onnx"), faces)
    assert least > 0.995
    assert kernels(tmp_path)["QLinearConv"] == 2
    assert facts["float_share"] < 0.05


def test_weights_in_constant_nodes_and_outlying_channels_become_int8(tmp_path, faces):
    path = saved(ready(convolutions(Tokens())), tmp_path / "fp32.onnx", do_constant_folding=False)
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del model.graph.initializer[:]
    onnx.save(model, path)
    facts, least = quantised(path, faces)
    assert least > 0.995
    assert facts["bytes"] < facts["fp32_bytes"] / 2
    assert not kernels(tmp_path).keys() & {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}


@pytest.mark.parametrize("most_groups", [48, 3])
def test_only_the_sensitive_layers_stay_in_float(tmp_path, faces, monkeypatch, most_groups):
    monkeypatch.setattr("oneflow_face.export.sensitivity._MOST_GROUPS", most_groups)
    layers = [nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1), Offset(32), nn.Conv2d(32, 64, 1)]
    network = ready(convolutions(*layers, nn.ReLU(), nn.Conv2d(64, 64, 1), width=32))
    facts, least = quantised(saved(network, tmp_path / "fp32.onnx"), faces)
    assert least > 0.995
    assert facts["bytes"] < facts["fp32_bytes"] / 2
    # The stem and the sensitive layer, and in a group of two its neighbour as well.
    assert kernels(tmp_path)["Conv"] == (2 if most_groups == 48 else 3)
    stored = onnx.load(tmp_path / "int8.onnx").graph.initializer
    in_int8 = sum(np.prod(t.dims) for t in stored if t.data_type == t.INT8 and len(t.dims) > 1)
    total = sum(tensor.numel() for tensor in network.parameters())
    assert facts["float_share"] == pytest.approx(1 - in_int8 / total, abs=0.01)


def test_a_float_layer_between_two_in_int8_runs_in_float(tmp_path, faces):
    layers = [nn.Conv2d(64, 64, 1), nn.Conv2d(64, 64, 1, groups=64), nn.Conv2d(64, 64, 1)]
    quantised(saved(ready(convolutions(*layers)), tmp_path / "fp32.onnx"), faces)
    found = kernels(tmp_path)
    assert (found["Conv"], found["QLinearConv"]) == (2, 2)


def test_a_sensitive_layer_too_large_to_keep_is_refused_and_replaces_nothing(tmp_path, faces):
    network = nn.Sequential(nn.Conv2d(3, 256, 4, 4), Offset(256), nn.Flatten())
    path, out = saved(network, tmp_path / "fp32.onnx"), tmp_path / "int8.onnx"
    out.write_text("mine")
    with pytest.raises(JobError, match="agrees badly"):
        export_model(
            ModelSource(path), out, calibration=find_source(faces, labelled=False), overwrite=True
        )
    assert (set(tmp_path.iterdir()), out.read_text()) == ({path, out}, "mine")


def test_the_check_uses_images_that_tuning_did_not_see(tmp_path):
    from oneflow_face.export.int8 import write_int8

    network = ready(convolutions(nn.Conv2d(64, 64, 1, bias=False)))
    images = FACES // 32 + 124
    images[::3] = FACES[::3]  # Only these leave the narrow range of the rest.
    with pytest.raises(JobError, match="agrees badly"):
        write_int8(ModelSource(saved(network, tmp_path / "fp32.onnx")), tmp_path / "out", images)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_file_that_takes_pixels_with_channels_last_is_quantised(tmp_path, faces, dtype):
    network = nn.Sequential(Pixels(), ready(convolutions(nn.Conv2d(64, 64, 1))))
    path = saved(network, tmp_path / "fp32.onnx", torch.tensor(FACES[:1], dtype=dtype))
    assert quantised(path, faces)[1] > 0.995
    assert kernels(tmp_path)["QLinearConv"] == 1


def test_a_file_with_nothing_to_quantise_is_refused(tmp_path, faces):
    network = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Flatten())
    with pytest.raises(UserError, match="no dense convolution or linear layer"):
        quantised(saved(network, tmp_path / "fp32.onnx"), faces)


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
