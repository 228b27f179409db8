"""Find the backbone in a foreign state dict, and tell the network from its keys and shapes."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import IRESNET, MOBILEFACENET, NETWORKS, VIT, VIT_PATCH
from oneflow_face.models.spec import ModelSpec, Weights

Tensor = TypeVar("Tensor")

_MAX_DEPTH = 3


def find_backbone(saved: object, kind: type[Tensor], path: Path) -> dict[str, Tensor]:
    """The backbone's tensors, without the prefix or the dicts that they were saved under.

    That covers `module.`, `backbone.` and `state_dict_backbone`. What lies outside the prefix
    is the head or the optimiser.
    """
    tensors = dict(_flatten(saved, kind))
    prefixes = [
        key.removesuffix(anchor) for key in tensors for anchor in _FAMILIES if key.endswith(anchor)
    ]
    if not prefixes:
        found = f"its keys start with {', '.join(list(tensors)[:3])}" if tensors else "no tensors"
        raise UserError(
            f"{path} holds no ResNet, MobileFaceNet or ViT of arcface_torch ({found}). "
            "Give the backbone's weights, such as model.pt."
        )
    if len(prefixes) > 1:
        raise UserError(
            f"{path} holds {len(prefixes)} backbones, under {', '.join(map(repr, prefixes))}. "
            "Save the one that you want by itself."
        )
    (prefix,) = prefixes
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def _flatten(saved: object, kind: type[Tensor], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Mapping) and depth < _MAX_DEPTH:
        for key, value in saved.items():
            if isinstance(value, kind):
                yield str(key), value
            for inner, tensor in _flatten(value, kind, depth + 1):
                yield f"{key}.{inner}", tensor


def identify(
    weights: Weights, network: str | None, path: Path, **known: Any
) -> tuple[ModelSpec, Weights]:
    """The spec, and the weights as float32 with BatchNorm's counters filled in.

    `network` is used where the keys fit no network. `known` are fields that shapes cannot show.
    """
    describe = next(
        (_FAMILIES[key] for key in _FAMILIES if key in weights), _describe_mobilefacenet
    )
    try:
        spec = ModelSpec(**describe(weights, network), **known)
    except KeyError as error:
        raise UserError(f"{path} lacks {error.args[0]}. Give a whole backbone.") from error
    except (UserError, IndexError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error
    counters = {
        key.replace("running_var", "num_batches_tracked"): np.zeros((), np.int64)
        for key in weights
        if key.endswith(".running_var")
    }
    return spec, {
        key: np.asarray(array, np.int64 if key in counters else np.float32, order="C")
        for key, array in (counters | weights).items()
    }


def _describe_iresnet(weights: Weights, network: str | None) -> dict[str, Any]:
    blocks = tuple(_count(weights, rf"layer{stage}\.(\d+)\.") for stage in (1, 2, 3, 4))
    return {
        "network": _name(IRESNET, weights["conv1.weight"].shape[0], blocks, network),
        "activation": "prelu" if "prelu.weight" in weights else "relu",
        **_describe_end(weights["fc.weight"], weights.get("gdc.weight")),
    }


def _describe_mobilefacenet(weights: Weights, network: str | None) -> dict[str, Any]:
    stacks = (rf"layers\.{index}\.layers\.(\d+)\.layers\." for index in (1, 3, 5, 7))
    blocks = tuple(_count(weights, stack) or 1 for stack in stacks)
    width = weights["layers.0.layers.0.weight"].shape[0]
    is_y1 = width == NETWORKS["y1"].width
    return {
        "network": "y1" if is_y1 else _name(MOBILEFACENET, width, blocks, network),
        "net_blocks": blocks if is_y1 else (),
        "activation": "prelu" if "conv_sep.layers.2.weight" in weights else "relu",
        **_describe_end(
            weights["features.layers.2.weight"], weights.get("features.layers.0.layers.0.weight")
        ),
    }


def _describe_vit(weights: Weights, network: str | None) -> dict[str, Any]:
    _, patches, width = weights["pos_embed"].shape
    size = VIT_PATCH * math.isqrt(patches)
    return {
        "network": _name(VIT, width, (_count(weights, r"blocks\.(\d+)\."),), network),
        "embedding_size": weights["feature.2.weight"].shape[0],
        # A face of 112 pixels has as many whole patches as one of 108.
        "image_size": 112 if size == 108 else size,
    }


_FAMILIES = {
    "layer1.0.conv1.weight": _describe_iresnet,
    "conv_sep.layers.0.weight": _describe_mobilefacenet,
    "blocks.0.attn.qkv.weight": _describe_vit,
}
"""Each by a key that only it has."""


def _describe_end(linear: np.ndarray, depthwise: np.ndarray | None) -> dict[str, Any]:
    """E differs from FC only by its dropout, which leaves no trace in the weights."""
    side = math.isqrt(linear.shape[1] // 512) if depthwise is None else depthwise.shape[-1]
    return {
        "embedding_size": linear.shape[0],
        "fc_type": "FC" if depthwise is None else "GDC",
        "image_size": 16 * side,
    }


def _count(weights: Weights, pattern: str) -> int:
    return len({found[1] for key in weights if (found := re.match(pattern, key))})


def _name(family: str, width: int, blocks: tuple[int, ...], given: str | None) -> str:
    for name, network in NETWORKS.items():
        if (network.family, network.width, network.blocks) == (family, width, blocks):
            return name
    if given is None:
        raise UserError(
            f"no known network has blocks {blocks} and a stem of {width} channels. "
            "Name the network with --network to see which weights do not fit it."
        )
    return given
