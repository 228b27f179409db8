"""Find the backbone in a foreign state dict, and tell the network from its keys and shapes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import (
    MOBILEFACENET,
    RECOGNISED,
    UnknownNetworkError,
    network_named,
)
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.source import ModelSource

Tensor = TypeVar("Tensor")

_MAX_DEPTH = 3


@dataclass(frozen=True)
class StateFile:
    """All the tensors of a PyTorch or safetensors file. They may still lie on the disk."""

    path: Path
    tensors: Weights
    """Each key is the dotted path of the dicts that the tensor was saved in."""
    has_arch: bool = False

    def under(self, prefix: str) -> Weights:
        return {
            key.removeprefix(prefix): np.array(to_float32(array), order="C")
            for key, array in self.tensors.items()
            if key.startswith(prefix)
        }


def find_backbone(saved: object, kind: type[Tensor], source: ModelSource) -> dict[str, Tensor]:
    """Return the backbone's tensors, without the prefix that they were saved under."""
    tensors = dict(flatten(saved, kind))
    prefix = find_prefix(tensors, RECOGNISED, source)
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def find_prefix(tensors: Mapping[str, object], markers: Iterable[str], source: ModelSource) -> str:
    """Find the prefix, such as `module.`, that sets the backbone apart from head and optimiser."""
    prefixes = [key.removesuffix(each) for each in markers for key in tensors if key.endswith(each)]
    if not tensors:
        raise UserError(
            f"{source.path} holds no tensors. Give the backbone's weights, such as model.pt."
        )
    if not prefixes:
        raise UserError(
            f"{source.path} holds no ResNet, MobileFaceNet or ViT that is known here (its keys "
            f"start with {', '.join(list(tensors)[:3])}). Is it a backbone of another kind? "
            f"{_other_routes(source)}"
        )
    if len(prefixes) > 1:
        raise several_backbones(prefixes, source.path)
    return prefixes[0]


def flatten(saved: object, kind: type[Tensor], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield nested dicts' tensors by dotted key, without the `_orig_mod.` of torch.compile."""
    if isinstance(saved, Mapping) and depth < _MAX_DEPTH:
        for key, value in saved.items():
            if isinstance(value, kind):
                yield str(key).replace("_orig_mod.", ""), value
            for inner, tensor in flatten(value, kind, depth + 1):
                yield f"{key}.{inner}", tensor


def several_backbones(prefixes: list[str], path: Path) -> UserError:
    return UserError(
        f"{path} holds {len(prefixes)} backbones, under {', '.join(map(repr, prefixes))}. "
        "Save the one that you want by itself."
    )


def not_built_in(network: str, source: ModelSource) -> UserError:
    return UserError(
        f"{source.path} holds {network}, which is not built in. {_other_routes(source)}"
    )


def _other_routes(source: ModelSource) -> str:
    return (
        "Export it to ONNX with its own code: `eval` and `embed` run that, and teacher=FILE.onnx "
        "distils it into any network. Or name its code with "
        f"{source.network_option('module:function')}."
    )


def for_rgb(spec: ModelSpec, weights: Weights) -> Weights:
    """Make weights that were trained on BGR take RGB, by reversing the first convolution."""
    key = network_named(spec.network).family.first_conv
    return weights | {key: weights[key][:, ::-1].copy()}


def identify(weights: Weights, source: ModelSource, **known: Any) -> tuple[ModelSpec, Weights]:
    """Return the spec, and the weights as float32 with BatchNorm's counters filled in.

    The network of `source` is assumed where the shapes fit none. `known` has the spec's fields that
    shapes cannot show.
    """
    family = next((RECOGNISED[key] for key in RECOGNISED if key in weights), MOBILEFACENET)
    assert family.describe is not None
    path = source.path
    shapes = {key: array.shape for key, array in weights.items()}
    try:
        spec = ModelSpec(**family.describe(shapes, source.network), **known)
    except UnknownNetworkError as error:
        raise UserError(
            f"{path}: {error} Name the network with {source.network_option('NAME')} to see which "
            "weights do not fit it."
        ) from error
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
