import argparse
import json
import pathlib
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch

from oneflow_face.errors import UserError
from oneflow_face.export.model import export_model
from oneflow_face.inference.model import open_model
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import METADATA_KEY, read_safetensors
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.models import own_networks
from tests.models.trained import distance, trained_weights
from tests.weights.foreign import makers
from tests.weights.foreign.makers import PROBES, ir18, run, state

SMALL = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=16)
TENSORS = {key: torch.tensor(array) for key, array in trained_weights(SMALL).items()}
FIRST = "layers.0.layers.0.weight"


def assert_embeds(path, expected, **options):
    assert distance(open_model(ModelSource(path, **options)).embed(PROBES), expected) < 1e-4


def test_adaface_takes_bgr_also_after_export_to_arcface_torchs_keys(tmp_path):
    expected = makers.save_adaface(tmp_path / "adaface.ckpt")
    assert distance(run(ir18()), expected) > 0.1
    assert_embeds(tmp_path / "adaface.ckpt", expected)
    export_model(ModelSource(tmp_path / "adaface.ckpt"), tmp_path / "out", file_format="oneflow")
    assert_embeds(tmp_path / "out", expected)


def test_bare_ir_keys_need_their_colour_order(tmp_path):
    torch.save(state(ir18()), tmp_path / "ir.pth")
    with pytest.raises(UserError, match=r"--bgr if .* or --rgb if"):
        open_model(ModelSource(tmp_path / "ir.pth"))
    for bgr in (True, False):
        assert_embeds(tmp_path / "ir.pth", run(ir18(), bgr=bgr), bgr=bgr)


def test_cvlface_takes_rgb(tmp_path):
    safetensors.torch.save_file(state(ir18(), "model.net."), tmp_path / "model.safetensors")
    assert_embeds(tmp_path, run(ir18()))


@pytest.mark.parametrize("prefix", ["features.module.", "module.features."])
def test_magface_has_its_own_input_and_epsilon(tmp_path, prefix):
    assert_embeds(tmp_path / "00025.pth", makers.save_magface(tmp_path / "00025.pth", prefix))


def test_magfaces_input_is_kept_only_in_files_that_cannot_be_misread(tmp_path):
    source, out = tmp_path / "00025.pth", tmp_path / "out.safetensors"
    expected = makers.save_magface(source)
    export_model(ModelSource(source), out)
    assert_embeds(out, expected)
    assert json.loads(read_safetensors(out)[0][METADATA_KEY])["version"] == 2
    with pytest.raises(UserError, match="pads images with the pixel value 0"):
        export_model(ModelSource(source), tmp_path / "folder", file_format="oneflow")


def cvlface_folder(folder, text):
    torch.save({f"net.{key}": tensor for key, tensor in TENSORS.items()}, folder / "model.pt")
    (folder / "model.yaml").write_bytes(text)
    return folder


@pytest.mark.parametrize(
    ("text", "flipped"),
    [
        (b"input_size:\n- 3\n- 16\n- 16\ncolor_space: RGB\noutput_dim: 8\n", False),
        (b"output_dim: '8'\n", False),
        (b"color_space: 'BGR'", True),
        ("color_space: BGR  # \xe9\r\n".encode("utf-16"), True),
    ],
)
def test_a_model_yaml_is_obeyed(tmp_path, text, flipped):
    _, weights = open_weights(ModelSource(cvlface_folder(tmp_path, text)))
    assert np.array_equal(weights[FIRST], TENSORS[FIRST].flip(1) if flipped else TENSORS[FIRST])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"output_dim: 512", "another output_dim"),
        (b"input_size: [3, 112, 112]", "another input_size"),
        (b"color_space: YUV", "neither RGB nor BGR"),
        (b"color_space: RGB", "leave out --bgr"),
        (b"name: !!python/name:math.pi", "not plain YAML"),
        (b"", "holds no keys"),
    ],
)
def test_a_model_yaml_that_cannot_be_obeyed_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_weights(ModelSource(cvlface_folder(tmp_path, text), bgr=True))


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        (["input_layer.0.weight", "body.0.res_layer.se_block.fc1.weight"], "IR-SE"),
        (["input_layer.0.weight", "body.0.res_layer.5.fc1.weight"], "IR-SE"),
        (["input_layer.0.weight", "body.0.res_layer.7.weight"], "bottleneck"),
        (["patch_embed.proj.weight", "blocks.0.attn.qkv.weight"], "patch-8 ViT"),
        (["layer1.0.conv1.weight", "layer1.0.bn2.weight"], "two BatchNorms a block.*timm"),
        (["layer1.0.conv1.weight", "layer1.0.conv3.weight"], "bottleneck.*timm"),
    ],
)
def test_a_network_that_has_no_place_is_refused_by_name(tmp_path, keys, name):
    torch.save({f"net.{key}": torch.ones(4, 3, 8, 8) for key in keys}, tmp_path / "model.pt")
    with pytest.raises(UserError, match=rf"{name}.*ONNX.*teacher="):
        open_weights(ModelSource(tmp_path))


def test_bfloat16_safetensors_of_a_partly_compiled_network_are_read(tmp_path):
    halves = {k: t.bfloat16() if t.ndim else t for k, t in TENSORS.items()}
    compiled = {key.replace(".0.", ".0._orig_mod.", 1): t for key, t in halves.items()}
    safetensors.torch.save_file(compiled, tmp_path / "model.safetensors")
    expected = {key: tensor.float().numpy() for key, tensor in halves.items()}
    np.testing.assert_equal(open_weights(ModelSource(tmp_path))[1], expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_scores_options_and_callbacks_beside_the_weights_are_passed_over(
    tmp_path, monkeypatch, zipped
):
    lightning = types.ModuleType("pytorch_lightning")
    for name, base in (("ModelCheckpoint", object), ("AttributeDict", dict)):
        setattr(lightning, name, type(name, (base,), {"__module__": lightning.__name__}))
    saved = {
        "state_dict": TENSORS,
        "best": np.float64(0.99),
        "folds": np.ones(10, np.float32),
        "args": argparse.Namespace(output=pathlib.Path("runs")),
        "callbacks": {lightning.ModelCheckpoint: {"score": torch.ones(())}},
        "hyper_parameters": lightning.AttributeDict(arch="ir_50"),
    }
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, lightning.__name__, lightning)
        torch.save(saved, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    np.testing.assert_equal(
        open_weights(ModelSource(tmp_path / "last.ckpt"))[1], trained_weights(SMALL)
    )


def save_fp8(path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: torch.save(TENSORS, path, pickle_protocol=4), "protocol 4"),
        (lambda path: torch.save({"w": TENSORS, "f": json.dumps}, path), r"json\.dumps"),
        (lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(path), "TorchScript"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda path: path.write_text("<!DOCTYPE html><title>Virus scan</title>"), "web page"),
        (save_fp8, "type F8_E4M3"),
    ],
)
def test_a_file_that_is_not_opened_gets_the_true_cause(tmp_path, save, cause):
    save(tmp_path / "model.pt")
    with pytest.raises(UserError, match=cause):
        open_weights(ModelSource(tmp_path / "model.pt"))


@pytest.mark.parametrize(("width", "size", "prefix"), [(512, 112, ""), (24, 32, "module.net.")])
def test_any_state_dict_that_fits_a_users_function_is_read(tmp_path, width, size, prefix):
    name, module = f"{own_networks.__name__}:Staged", own_networks.Staged(width, size)
    torch.save({"state_dict": state(module, prefix), "head": torch.ones(3)}, tmp_path / "own.pt")
    model = open_model(ModelSource(tmp_path / "own.pt", name))
    assert (model.embedding_size, model.image_size) == (width, size)
    pixels = np.resize(PROBES, (2, size, size, 3))
    assert distance(model.embed(pixels), module(makers.planes(pixels)).detach().numpy()) < 1e-5


def test_a_users_function_gets_the_jobs_sizes_or_the_misfits_are_listed(tmp_path):
    like = ModelSpec(f"{own_networks.__name__}:Staged", 5, image_size=17)
    torch.save(state(own_networks.Staged(5, 17)), tmp_path / "model.pt")
    assert open_weights(ModelSource(tmp_path, like.network), like=like)[0] == like
    with pytest.raises(UserError, match=r"another shape \(1\.weight"):
        open_weights(ModelSource(tmp_path, like.network))
    with pytest.raises(UserError, match=r"missing \(gain"):
        open_weights(ModelSource(tmp_path, f"{own_networks.__name__}:Plain"))
