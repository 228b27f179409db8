import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.engines.select import check_engine
from oneflow_face.errors import UserError
from oneflow_face.export.model import export_model
from oneflow_face.inference.model import open_model
from oneflow_face.models.build import build_backbone, initial_weights
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.source import ModelSource


def own(name):
    return ModelSpec(f"tests.models.own_networks:{name}", 8, image_size=16)


def test_a_module_keeps_its_keys_and_initialisation_and_follows_the_seed():
    spec, state = own("Plain"), torch.get_rng_state()
    backbone = build_backbone(spec)
    first, again, other = (initial_weights(backbone, spec, seed) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["linear.weight"], other["linear.weight"])
    assert first["gain"].tolist() == [3] * 8
    assert first["stages.1.running_var"].tolist() == [1] * 4
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "cannot be imported .*no attribute 'absent'"),
        ("without_arguments", "keywords embedding_size and image_size"),
        ("forgetful", "returns NoneType"),
        ("too_wide", r"into \(3, 9\) in evaluation.* \(3, 8\)"),
        ("Auxiliary", "into tuple in training"),
        ("for_another_size", r"fails on images .*own_networks\.py:\d+"),
        ("frozen", "nothing to train"),
        ("infinite", "buffer mask"),
    ],
)
def test_an_unsound_module_is_refused_when_it_is_built(name, message):
    with pytest.raises(UserError, match=message):
        build_backbone(own(name))


def test_a_model_file_imports_nothing_until_the_user_names_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stranger.py").write_text("open('ran', 'w').close()")
    save_model(Path("model.safetensors"), ModelSpec("stranger:build"), {"w": np.ones(1)})
    with pytest.raises(UserError, match="add --network stranger:build"):
        open_model(ModelSource(tmp_path))
    with pytest.raises(UserError, match="add --network stranger:build"):
        export_model(ModelSource(tmp_path), Path("out.safetensors"))
    with pytest.raises(UserError, match="but the network is given as r18"):
        open_model(ModelSource(tmp_path, network="r18"))
    assert not Path("ran").exists()
    with pytest.raises(UserError, match="no attribute 'build'"):
        open_model(ModelSource(tmp_path, network="stranger:build"))
    assert Path("ran").exists()


def test_a_module_that_onnx_cannot_express_is_named(tmp_path):
    pytest.importorskip("onnxscript")
    spec = own("Branching")
    save_model(tmp_path / "model.safetensors", spec, initial_weights(None, spec, 0))
    with pytest.raises(UserError, match=r"cannot follow .*Branching"):
        export_model(ModelSource(tmp_path, network=spec.network), tmp_path / "out.onnx")
    export_model(ModelSource(tmp_path, network=spec.network), tmp_path / "out.safetensors")


@pytest.mark.parametrize("network", ["vit_t", "inception_v3", "mine:build"])
def test_oneflow_refuses_the_families_that_it_cannot_build(network):
    with pytest.raises(UserError, match=f"network={network}"):
        check_engine(Settings(engine="oneflow", network=network))


@pytest.mark.slow
def test_two_ranks_find_a_module_in_the_working_folder(tmp_path, program):
    shutil.copy(Path(__file__).with_name("own_networks.py"), tmp_path / "mine.py")
    settings = "network=mine:Plain image_size=16 embedding_size=8 device_num_per_node=2 graph=False"
    data = "use_synthetic_data=True num_classes=10 num_image=16 batch_size=4 num_epoch=1"
    program("train", "base", "output=run", *settings.split(), *data.split(), cwd=tmp_path)
    done = program("export", "run", "out.onnx", "--network", "mine:Plain", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["difference"] < 1e-5
