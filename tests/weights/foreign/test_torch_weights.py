from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from oneflow_face.errors import UserError
from oneflow_face.inference.model import open_model
from oneflow_face.models.registry import NETWORKS
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.foreign.state_dict import identify
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.models.trained import empty_backbone, trained_weights

SPEC = ModelSpec("mbf", 24, image_size=32)
WEIGHTS = trained_weights(SPEC)


def tensors(prefix=""):
    return {prefix + key: torch.tensor(array) for key, array in WEIGHTS.items()}


def training_state():
    return {
        "epoch": 3,
        "state_dict_backbone": tensors(),
        "state_dict_softmax_fc": {"weight": torch.ones(5, 24)},
        "state_optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(tensors(), path),
        lambda path: torch.save(tensors("module."), path),
        lambda path: torch.save(tensors("_orig_mod.module."), path),
        lambda path: torch.save(training_state(), path),
        lambda path: torch.save(tensors(), path, _use_new_zipfile_serialization=False),
        lambda path: safetensors.numpy.save_file(WEIGHTS, path),
    ],
    ids=["bare", "module", "compiled", "checkpoint", "before torch 1.6", "safetensors"],
)
def test_a_state_dict_is_found_however_it_was_saved(tmp_path, save):
    save(tmp_path / "model.pt")
    spec, weights = open_weights(ModelSource(tmp_path))
    assert spec == SPEC
    np.testing.assert_equal(weights, WEIGHTS)


def test_half_precision_weights_are_widened(tmp_path):
    halves = {key: tensor.bfloat16() for key, tensor in tensors().items()}
    torch.save(halves, tmp_path / "model.pt")
    _, weights = open_weights(ModelSource(tmp_path / "model.pt"))
    for key, array in weights.items():
        assert array.dtype == WEIGHTS[key].dtype
        assert np.array_equal(array, halves[key].float())


@pytest.mark.parametrize(
    "spec",
    [
        *(ModelSpec(name) for name in NETWORKS if NETWORKS[name].family.on_oneflow),
        *map(ModelSpec, ("vit_t", "vit_s", "vit_b", "vit_l_dp005_mask_005")),
        ModelSpec("vit_t", 64, image_size=45),
        ModelSpec("r34", 128, "GDC", image_size=96, activation="relu"),
        ModelSpec("y1", 64, "FC", (2, 8, 16, 1), 128),
    ],
    ids=lambda spec: spec.network,
)
def test_the_network_is_told_from_keys_and_shapes(spec):
    state = empty_backbone(spec).state_dict()
    weights = {key: np.zeros(tensor.shape, np.float32) for key, tensor in state.items()}
    assert identify(weights, ModelSource(Path("model.pt")))[0] == spec


def test_a_vit_takes_the_name_of_any_variant_with_its_layers(tmp_path):
    weights = trained_weights(ModelSpec("vit_t", 8, image_size=18))
    safetensors.numpy.save_file(weights, tmp_path / "model.pt")
    assert (
        open_weights(ModelSource(tmp_path, "vit_t_dp005_mask0"))[0].network == "vit_t_dp005_mask0"
    )
    with pytest.raises(UserError, match="holds vit_t, but"):
        open_weights(ModelSource(tmp_path, "vit_s"))


def test_with_a_named_network_unmatched_weights_are_listed(tmp_path):
    state = {key: w for key, w in tensors().items() if not key.startswith("layers.5.layers.5.")}
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"blocks \(1, 4, 5, 2\).*--network"):
        open_model(ModelSource(tmp_path / "model.pt"))
    with pytest.raises(UserError, match=r"model\.pt: .* 20 missing \(layers\.5\.layers\.5\."):
        open_model(ModelSource(tmp_path / "model.pt", network="mbf"))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.nn.Linear(2, 2), "could run code"),
        ({"weight": torch.ones(2)}, "no ResNet, .* start with weight"),
        ({"model": tensors(), "ema": tensors()}, "2 backbones"),
    ],
    ids=["whole module", "other network", "two networks"],
)
def test_other_contents_are_refused(tmp_path, saved, message):
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(UserError, match=message):
        open_weights(ModelSource(tmp_path / "model.pt"))


@pytest.mark.parametrize("length", [0, 3, 5000])
def test_a_file_that_is_cut_short_is_named(tmp_path, length):
    path = tmp_path / "model.pt"
    torch.save(tensors(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"model\.pt is not a whole"):
        open_weights(ModelSource(path))
