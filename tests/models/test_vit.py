import pytest
import torch

from oneflow_face.models.build import build_backbone, initial_weights
from oneflow_face.models.spec import ModelSpec
from oneflow_face.models.vit import Block
from tests.models.trained import empty_backbone


def test_masking_keeps_129_patches_in_their_places_and_fills_the_rest():
    backbone = build_backbone(ModelSpec("vit_t", 8))
    images = torch.randn(2, 3, 112, 112)
    plain = backbone.eval().neck(backbone.stem(images)).view(2, 144, -1)
    masked = backbone.train().neck(backbone.stem(images)).view(2, 144, -1)
    hidden = (masked == backbone.mask_token).all(dim=2)
    assert hidden.sum(dim=1).tolist() == [15, 15]
    torch.testing.assert_close(masked[~hidden], plain[~hidden])


def test_drop_path_skips_each_branch_for_whole_images():
    torch.manual_seed(0)
    x = torch.randn(2000, 2, 8)
    untouched = (Block(8, 0.5)((x, None))[0] == x).flatten(1).all(dim=1)
    assert untouched.float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("network", "masked"), [("vit_t", True), ("vit_t_dp005_mask0", False)])
def test_every_trainable_parameter_gets_a_gradient(network, masked):
    backbone = build_backbone(ModelSpec(network, 8, image_size=18))
    backbone(torch.randn(3, 3, 18, 18)).square().sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in backbone.parameters())
    assert backbone.mask_token.requires_grad == masked


def test_first_weights_follow_the_published_recipe():
    spec = ModelSpec("vit_t", 8, image_size=18)
    weights = initial_weights(empty_backbone(spec), spec, 0)
    for key in ("pos_embed", "mask_token", "blocks.3.mlp.fc1.weight", "feature.0.weight"):
        assert weights[key].std() == pytest.approx(0.02, rel=0.15)
    for key in ("patch_embed.proj.weight", "patch_embed.proj.bias"):
        assert abs(weights[key]).max() == pytest.approx(243**-0.5, rel=0.05)
    assert not weights["blocks.3.mlp.fc1.bias"].any()
    assert (weights["norm.weight"] == 1).all()
