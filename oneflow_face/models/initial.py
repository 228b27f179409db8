"""First weights, drawn with NumPy so that every engine and rank starts alike."""

import math
import zlib

import numpy as np
from torch import nn

from oneflow_face.models.registry import IRESNET, NETWORKS, OWN, VIT, network_named
from oneflow_face.models.spec import ModelSpec, Weights


def initial_weights(backbone: nn.Module, spec: ModelSpec, seed: int) -> Weights:
    """A whole state dict. Each tensor depends only on the seed, its key and its shape.

    A user's own backbone initialises itself, from the seed.
    """
    family = network_named(spec.network).family
    if family == OWN:
        from oneflow_face.models.own import OwnBackbone

        state = OwnBackbone(spec, seed).state_dict()
        return {key: tensor.numpy(force=True) for key, tensor in state.items()}
    modules = dict(backbone.named_modules())
    weights = {}
    for key, tensor in backbone.state_dict().items():
        owner, _, name = key.rpartition(".")
        module, shape = modules[owner], tuple(tensor.shape)
        random = np.random.default_rng([seed, zlib.crc32(key.encode())])
        if family == VIT and isinstance(module, nn.Conv2d):
            weights[key] = _uniform(random, shape, fan_in=math.prod(module.weight.shape[1:]))
        elif len(shape) > 1:
            weights[key] = _draw(random, shape, spec)
        elif name == "num_batches_tracked":
            weights[key] = np.zeros(shape, np.int64)
        elif isinstance(module, nn.PReLU):
            weights[key] = np.full(shape, 0.25, np.float32)
        else:
            weights[key] = np.full(shape, name in ("weight", "running_var"), np.float32)
    return weights


def _draw(random: np.random.Generator, shape: tuple[int, ...], spec: ModelSpec) -> np.ndarray:
    network = NETWORKS[spec.network]
    if network.family == IRESNET and len(shape) == 2:
        return _uniform(random, shape, fan_in=shape[1])
    if network.family == VIT:
        std = 0.02  # arcface_torch truncates at 2, which is 100 deviations away.
    elif network.kaiming:
        std = math.sqrt(2 / (shape[0] * math.prod(shape[2:])))
    else:
        std = 0.1
    return random.standard_normal(shape, np.float32) * np.float32(std)


def _uniform(random: np.random.Generator, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
    """PyTorch's default."""
    return (2 * random.random(shape, np.float32) - 1) * np.float32(fan_in**-0.5)
