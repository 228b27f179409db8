"""Find the backbone in a foreign state dict, and tell the network from its keys and shapes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import MOBILEFACENET, RECOGNISED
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
        key.removesuffix(marker) for key in tensors for marker in RECOGNISED if key.endswith(marker)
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
    family = next((RECOGNISED[key] for key in RECOGNISED if key in weights), MOBILEFACENET)
    assert family.describe is not None
    shapes = {key: array.shape for key, array in weights.items()}
    try:
        spec = ModelSpec(**family.describe(shapes, network), **known)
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
