"""From a ModelSpec to a module and its first weights, on whichever framework answers to `torch`."""

import math
import zlib
from pkgutil import resolve_name
from typing import Any

import numpy as np
from torch import nn

from oneflow_face.models.registry import OWN, Family, network_named
from oneflow_face.models.spec import ModelSpec, Weights


def build_backbone(spec: ModelSpec) -> Any:
    """Build an `nn.Module` from scaled float images (n, 3, size, size) to embeddings (n, width).

    Its `stages()` are callables of about one block each, which chain to `forward`. The last stage
    is only the embedding layer, so that an engine can keep it in fp32. That stage takes a tensor,
    while the others may pass on tuples.

    A network named `module:function` is imported, so that name must come from the user.
    """
    return _module_class(network_named(spec.network).family)(spec)


def _module_class(family: Family) -> Any:
    """Import only this family's file, as OneFlow cannot stand in for torch in all of them."""
    return resolve_name(f"{__package__}.{family.module_class}")


def initial_weights(backbone: nn.Module, spec: ModelSpec, seed: int) -> Weights:
    """Draw a whole state dict with NumPy, so that every engine and rank starts alike.

    Each tensor depends only on the seed, its key and its shape. A user's own backbone initialises
    itself, from the seed.
    """
    network = network_named(spec.network)
    if network.family == OWN:
        state = _module_class(OWN)(spec, seed).state_dict()
        return {key: tensor.numpy(force=True) for key, tensor in state.items()}
    modules: dict[str, Any] = dict(backbone.named_modules())
    weights = {}
    for key, tensor in backbone.state_dict().items():
        owner, _, name = key.rpartition(".")
        module, shape = modules[owner], tuple(tensor.shape)
        random = np.random.default_rng([seed, zlib.crc32(key.encode())])
        if key in network.family.uniform_keys:
            bound = math.prod(module.weight.shape[1:]) ** -0.5
            weights[key] = (2 * random.random(shape, np.float32) - 1) * np.float32(bound)
        elif len(shape) > 1:
            fan_out = shape[0] * math.prod(shape[2:])
            std = math.sqrt(2 / fan_out) if network.kaiming else network.family.std
            weights[key] = random.standard_normal(shape, np.float32) * np.float32(std)
        elif name == "num_batches_tracked":
            weights[key] = np.zeros(shape, np.int64)
        elif isinstance(module, nn.PReLU):
            weights[key] = np.full(shape, 0.25, np.float32)
        else:
            weights[key] = np.full(shape, name in ("weight", "running_var"), np.float32)
    return weights
