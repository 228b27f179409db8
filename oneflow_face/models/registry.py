"""What each backbone family needs, and the networks that a config or a model file can name.

A new family is its module's file and its entries here. No framework loads until one is built.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from oneflow_face.errors import UserError
from oneflow_face.system.user_code import FUNCTION_NAME

Shapes = Mapping[str, tuple[int, ...]]

VIT_PATCH = 9


class UnknownNetworkError(UserError):
    """Weights of a known family have the shapes of none of its networks."""


@dataclass(frozen=True)
class Family:
    """What a family's networks share. By default it has only the torch engine and plain exports."""

    module_class: str
    """The class that is built from a ModelSpec, as `file:Class` for a file of this folder."""
    smallest_image: int = 16
    std: float = 0.1
    """The standard deviation of the initial weights."""
    uniform_keys: tuple[str, ...] = ()
    """The tensors that start uniform instead, as PyTorch's layers do."""
    on_oneflow: bool = False
    """The OneFlow engine trains it, and it can be exported as a OneFlow folder."""
    in_arcface_torch: bool = False
    first_conv: str = ""
    """The key of the weight that can absorb another scale of the input."""
    marker_key: str = ""
    """A key that only this family has, by which foreign weights are recognised."""
    describe: Callable[[Shapes, str | None], dict[str, Any]] | None = None
    """Gives ModelSpec's fields from such weights' shapes, and a network to assume if none fits."""


@dataclass(frozen=True)
class Network:
    family: Family
    blocks: tuple[int, ...] = ()
    """Blocks at each resolution."""
    fc_type: str = ""
    """Empty where the family has no choice of embedding layer."""
    width: int = 64
    """Channels of the stem."""
    takes_blocks: bool = False
    """`net_blocks` may replace `blocks`."""
    bn_eps: float = 1e-5
    embedding_bn_eps: float = 1e-5
    activation: str = "prelu"
    kaiming: bool = False
    """Start from Kaiming's normal weights, and not from the family's `std`."""
    drop_path: float = 0.0
    """The chance that training skips a branch of the last block. In the first it is 0."""
    masked: bool = False
    """Training hides a tenth of the patches."""

    @property
    def in_arcface_torch(self) -> bool:
        """Whether arcface_torch has this network. None of its own lets the blocks be chosen."""
        return self.family.in_arcface_torch and not self.takes_blocks


def _describe_iresnet(shapes: Shapes, network: str | None) -> dict[str, Any]:
    blocks = tuple(_count(shapes, rf"layer{stage}\.(\d+)\.") for stage in (1, 2, 3, 4))
    return {
        "network": _name(IRESNET, shapes[IRESNET.first_conv][0], blocks, network),
        "activation": "prelu" if "prelu.weight" in shapes else "relu",
        **_describe_embedding(shapes["fc.weight"], shapes.get("gdc.weight")),
    }


IRESNET = Family(
    "iresnet:IResNet",
    uniform_keys=("fc.weight",),
    on_oneflow=True,
    in_arcface_torch=True,
    first_conv="conv1.weight",
    marker_key="layer1.0.conv1.weight",
    describe=_describe_iresnet,
)


def _describe_mobilefacenet(shapes: Shapes, network: str | None) -> dict[str, Any]:
    stacks = (rf"layers\.{index}\.layers\.(\d+)\.layers\." for index in (1, 3, 5, 7))
    blocks = tuple(_count(shapes, stack) or 1 for stack in stacks)
    width = shapes[MOBILEFACENET.first_conv][0]
    is_y1 = width == NETWORKS["y1"].width
    return {
        "network": "y1" if is_y1 else _name(MOBILEFACENET, width, blocks, network),
        "net_blocks": blocks if is_y1 else (),
        "activation": "prelu" if "conv_sep.layers.2.weight" in shapes else "relu",
        **_describe_embedding(
            shapes["features.layers.2.weight"], shapes.get("features.layers.0.layers.0.weight")
        ),
    }


MOBILEFACENET = Family(
    "mobilefacenet:MobileFaceNet",
    on_oneflow=True,
    in_arcface_torch=True,
    first_conv="layers.0.layers.0.weight",
    marker_key="conv_sep.layers.0.weight",
    describe=_describe_mobilefacenet,
)


def _describe_vit(shapes: Shapes, network: str | None) -> dict[str, Any]:
    _, patches, width = shapes["pos_embed"]
    size = VIT_PATCH * math.isqrt(patches)
    return {
        "network": _name(VIT, width, (_count(shapes, r"blocks\.(\d+)\."),), network),
        "embedding_size": shapes["feature.2.weight"][0],
        # A face of 112 pixels has as many whole patches as one of 108.
        "image_size": 112 if size == 108 else size,
    }


VIT = Family(
    "vit:VisionTransformer",
    smallest_image=2 * VIT_PATCH,
    std=0.02,  # arcface_torch truncates at 2, which is 100 deviations away.
    uniform_keys=("patch_embed.proj.weight", "patch_embed.proj.bias"),
    in_arcface_torch=True,
    first_conv="patch_embed.proj.weight",
    marker_key="blocks.0.attn.qkv.weight",
    describe=_describe_vit,
)


INCEPTION = Family("inception:InceptionV3", smallest_image=75)
SLIM = Family("slim:SlimResNet", first_conv="blocks.0.conv.weight")
OWN = Family("own:OwnBackbone")

_VIT = Network(VIT, bn_eps=2e-5, embedding_bn_eps=2e-5)

NETWORKS = {
    "r18": Network(IRESNET, (2, 2, 2, 2), "FC"),
    "r34": Network(IRESNET, (3, 4, 6, 3), "FC"),
    "r50": Network(IRESNET, (3, 4, 14, 3), "FC"),
    "r100": Network(IRESNET, (3, 13, 30, 3), "FC"),
    "r200": Network(IRESNET, (6, 26, 60, 6), "FC"),
    "y1": Network(
        MOBILEFACENET, (1, 4, 6, 2), "GDC", takes_blocks=True, bn_eps=1e-3, embedding_bn_eps=2e-5
    ),
    "mbf": Network(MOBILEFACENET, (1, 4, 6, 2), "GDC", width=128, kaiming=True),
    "mbf_large": Network(MOBILEFACENET, (2, 8, 12, 4), "GDC", width=256, kaiming=True),
    "slim": Network(SLIM, (0, 1, 2), width=32, activation="relu", kaiming=True),
    "vit_t": replace(_VIT, width=256, blocks=(12,), drop_path=0.1, masked=True),
    "vit_t_dp005_mask0": replace(_VIT, width=256, blocks=(12,), drop_path=0.05),
    "vit_s": replace(_VIT, width=512, blocks=(12,), drop_path=0.1, masked=True),
    "vit_s_dp005_mask_0": replace(_VIT, width=512, blocks=(12,), drop_path=0.05),
    "vit_b": replace(_VIT, width=512, blocks=(24,), drop_path=0.1, masked=True),
    "vit_b_dp005_mask_005": replace(_VIT, width=512, blocks=(24,), drop_path=0.05, masked=True),
    "vit_l_dp005_mask_005": replace(_VIT, width=768, blocks=(24,), drop_path=0.05, masked=True),
    "vit_h": replace(_VIT, width=1024, blocks=(48,), drop_path=0.1),
    "inception_v3": Network(INCEPTION, bn_eps=1e-3, kaiming=True),
}

RECOGNISED = {
    each.family.marker_key: each.family for each in NETWORKS.values() if each.family.describe
}
"""The families that foreign weights can hold, by their marker keys."""


def network_named(name: str) -> Network:
    """Look up a built-in network, or describe a user's own without importing it."""
    if FUNCTION_NAME.fullmatch(name):
        return Network(OWN)
    if name not in NETWORKS:
        nearest = get_close_matches(name, NETWORKS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "Name your own as module:function."
        raise UserError(f"network {name!r} is not one of {', '.join(NETWORKS)}. {hint}")
    return NETWORKS[name]


def same_layers(first: str, second: str) -> bool:
    """Whether two built-in networks differ at most in how they are trained."""
    if first not in NETWORKS or second not in NETWORKS:
        return False
    one, other = (replace(NETWORKS[name], drop_path=0, masked=False) for name in (first, second))
    return one == other


def _describe_embedding(
    linear: tuple[int, ...], depthwise: tuple[int, ...] | None
) -> dict[str, Any]:
    """Describe the embedding layer. E is read as FC, as its dropout leaves no weights."""
    side = math.isqrt(linear[1] // 512) if depthwise is None else depthwise[-1]
    fc_type = "FC" if depthwise is None else "GDC"
    return {"embedding_size": linear[0], "fc_type": fc_type, "image_size": 16 * side}


def _count(shapes: Shapes, pattern: str) -> int:
    return len({found[1] for key in shapes if (found := re.match(pattern, key))})


def _name(family: Family, width: int, blocks: tuple[int, ...], given: str | None) -> str:
    for name, network in NETWORKS.items():
        if (network.family, network.width, network.blocks) == (family, width, blocks):
            return name
    if given is None:
        raise UnknownNetworkError(
            f"no known network has blocks {blocks} and a stem of {width} channels."
        )
    return given
