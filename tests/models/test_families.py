"""Every family is built, stepped, resumed and exported, each at the least that it allows."""

import numpy as np
import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.export.model import export_model
from oneflow_face.inference.model import open_model
from oneflow_face.models.registry import NETWORKS, network_named
from oneflow_face.training.job import train
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.models.trained import distance, images

FAMILIES = [
    {"network": "r18", "image_size": 17, "fc_type": "E"},
    {"network": "y1", "image_size": 224, "net_blocks": (1, 1, 1, 1)},
    {"network": "slim", "image_size": 18, "optimizer": "muon"},
    {"network": "vit_t", "image_size": 18},
    {"network": "inception_v3", "image_size": 75, "dropout": 0.2},
    {"network": "tests.models.own_networks:Plain", "image_size": 16, "optimizer": "muon"},
    {"network": "tests.models.own_networks:Staged", "image_size": 16},
]
JOB = {
    "use_synthetic_data": True,
    "num_classes": 40,
    "num_image": 8,
    "num_epoch": 1,
    "batch_size": 4,
    "sample_rate": 0.5,
    "embedding_size": 16,
    "lr": 0.001,
    "graph": False,
    "device": "cpu",
}


def trained(folder, family, **more):
    train(load_settings("base", JOB | family | more | {"output": str(folder)}), RankContext(), {})
    return open_weights(ModelSource(folder / "model.safetensors"), to_build=False)[1]


def test_no_family_is_left_out():
    tested = {network_named(family["network"]).family for family in FAMILIES}
    assert tested > {network.family for network in NETWORKS.values()}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family["network"])
@pytest.mark.slow
def test_a_family_trains_resumes_exactly_and_exports(tmp_path, family):
    run, network = tmp_path / "run", family["network"]
    whole = trained(tmp_path / "whole", family)
    halfway = trained(run, family, max_steps=1)
    np.testing.assert_equal(trained(run, family, resume=True), whole)
    matrices = [key for key, array in whole.items() if array.ndim > 1]
    assert not any(np.array_equal(halfway[key], whole[key]) for key in matrices)

    pytest.importorskip("onnxscript")
    result = export_model(ModelSource(run, network=network), tmp_path / "out.onnx")
    norms = sum(key.endswith("running_var") for key in whole)
    kept = 8 if network == "r18" else 0
    assert (result["batch_norms_folded"], result["batch_norms_kept"]) == (norms - kept, kept)
    pixels = images(family["image_size"])
    expected = open_model(ModelSource(run, network=network)).embed(pixels)
    assert distance(open_model(ModelSource(tmp_path / "out.onnx")).embed(pixels), expected) < 1e-4
