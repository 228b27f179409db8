import math
from functools import reduce

import numpy as np
import pytest
import torch

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.models.build import build_backbone, initial_weights
from oneflow_face.models.registry import NETWORKS
from oneflow_face.models.spec import FC_TYPES, ModelSpec, check_weights
from tests.models.trained import empty_backbone

# Counted by arcface_torch, which includes the scale that is fixed at 1.
PARAMETERS = {
    "r18": 24_025_600,
    "r34": 34_139_328,
    "r50": 43_590_848,
    "r100": 65_156_160,
    "r200": 118_833_920,
    "mbf": 2_059_520,
    "mbf_large": 6_314_880,
    "vit_t": 19_137_792,
}


@pytest.mark.parametrize(("network", "count"), PARAMETERS.items())
def test_parameter_counts_are_arcface_torchs(network, count):
    assert sum(p.numel() for p in empty_backbone(ModelSpec(network)).parameters()) == count


def test_inception_has_the_published_maps_and_convolutions():
    backbone = empty_backbone(ModelSpec("inception_v3", image_size=299))
    x, shapes = torch.empty(2, 3, 299, 299, device="meta"), []
    for stage in backbone.stages():
        x = stage(x)
        shapes.append(tuple(x.shape[1:3]))
    assert list(dict.fromkeys(shapes)) == [
        *((192, 35), (256, 35), (288, 35), (768, 17), (1280, 8), (2048, 8), (2048,), (512,))
    ]
    body = [*backbone.stem.parameters(), *backbone.blocks.parameters()]
    assert sum(p.numel() for p in body) == 21_785_568


def test_y1_trains_as_many_parameters_as_the_original():
    backbone = empty_backbone(ModelSpec("y1", 128))
    assert sum(p.numel() for p in backbone.parameters() if p.requires_grad) == 1_003_136


@pytest.mark.parametrize("network", [name for name in NETWORKS if NETWORKS[name].family.on_oneflow])
def test_every_network_is_a_few_shapes_of_stage_from_image_to_embedding(network):
    x, shapes = torch.empty(2, 3, 112, 112, device="meta"), set()
    for stage in empty_backbone(ModelSpec(network, 24)).eval().stages():
        before, x = x.shape, stage(x)
        shapes.add((before, x.shape))
    assert x.shape == (2, 24)
    assert len(shapes) <= 11


@pytest.mark.parametrize("fc_type", FC_TYPES)
@pytest.mark.parametrize(
    ("network", "blocks", "size"),
    [("r18", (), 25), ("y1", (2, 1, 3, 1), 50), ("mbf", (), 16), ("mbf_large", (), 16)],
)
def test_stages_chain_to_forward_and_train_every_parameter(network, blocks, size, fc_type):
    backbone = build_backbone(ModelSpec(network, 24, fc_type, blocks, size))
    x = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    staged = reduce(lambda value, stage: stage(value), backbone.stages(), x)
    assert torch.equal(staged, backbone(x))
    staged.square().sum().backward()
    fixed = [name for name, p in backbone.named_parameters() if p.grad is None]
    learns_scale = network.startswith("mbf") and fc_type == "GDC"
    scale = "features.weight" if network == "r18" else "features.layers.3.weight"
    assert fixed == ([] if learns_scale else [scale])


@pytest.mark.parametrize(("fc_type", "drops"), [("E", True), ("FC", False)])
def test_only_fc_type_e_drops_out_unasked(fc_type, drops):
    backbone = build_backbone(
        spec_from_settings(Settings(network="y1", fc_type=fc_type, image_size=16))
    )
    x = torch.randn(4, 3, 16, 16)
    assert torch.equal(backbone(x), backbone(x)) != drops
    assert torch.equal(backbone.eval()(x), backbone(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "r10"}, "Did you mean r100"),
        ({"network": "inception_v3", "image_size": 74}, "at least 75"),
        ({"network": "vit_t", "fc_type": "GDC"}, "Remove fc_type"),
        ({"network": "mine:build", "dropout": 0.1}, "cannot reach inside"),
        ({"network": "nets/mine.py"}, "module:function"),
        ({"network": "r50", "net_blocks": (1, 2, 3, 4)}, "only y1"),
        ({"network": "y1", "net_blocks": (1, 5000, 3, 4)}, "four counts"),
    ],
)
def test_impossible_networks_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        spec_from_settings(Settings(**settings))


def test_first_weights_follow_the_seed_and_the_published_recipe():
    spec = ModelSpec("mbf", 16)
    backbone = build_backbone(spec)
    first, again, other = (initial_weights(backbone, spec, seed) for seed in (0, 0, 1))
    for key, tensor in backbone.state_dict().items():
        assert np.array_equal(first[key], again[key])
        assert first[key].dtype == tensor.numpy().dtype
        if tensor.ndim < 2:
            assert np.array_equal(first[key], tensor.numpy())
        else:
            assert not np.array_equal(first[key], other[key])
            kaiming = torch.nn.init.kaiming_normal_(tensor.clone(), mode="fan_out")
            assert first[key].std() == pytest.approx(kaiming.std().item(), rel=0.15)


def test_a_resnet_starts_with_wide_convolutions_and_a_narrow_linear_layer():
    spec = ModelSpec("r18", 16, image_size=16)
    weights = initial_weights(empty_backbone(spec), spec, 0)
    assert weights["layer3.1.conv2.weight"].std() == pytest.approx(0.1, rel=0.01)
    assert np.abs(weights["fc.weight"]).max() == pytest.approx(1 / math.sqrt(512), rel=0.01)


def test_weights_that_do_not_fit_are_named():
    expected = {"a": (2,), "b": (3,), "c": ()}
    with pytest.raises(
        UserError, match=r"missing \(b\).*network \(d\).*a is \(4,\) and not \(2,\)"
    ):
        check_weights(expected, {"a": np.zeros(4), "c": np.zeros(()), "d": np.zeros(1)})
