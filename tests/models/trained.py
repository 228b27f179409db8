"""Weights that behave like trained ones, and a way to run them that needs no engine."""

import numpy as np
import torch

from oneflow_face.models.build import build_backbone


def images(size, count=3):
    return np.random.default_rng(1).integers(0, 256, (count, size, size, 3), np.uint8)


def scaled(pixels, std=127.5):
    return (torch.tensor(pixels).permute(0, 3, 1, 2).float() - 127.5) / std


def empty_backbone(spec):
    with torch.device("meta"):
        return build_backbone(spec)


def trained_weights(spec):
    """Every value is different, so a tensor in the wrong place changes the embedding."""
    random = np.random.default_rng(0)
    weights = {}
    for key, tensor in empty_backbone(spec).state_dict().items():
        values = np.asarray(random.random(tensor.shape, np.float32))
        if tensor.ndim > 1:
            weights[key] = (values - 0.5) * np.float32(3.5 * values[0].size ** -0.5)
        elif key.endswith(("bias", "running_mean")):
            weights[key] = (values - 0.5) / 5
        else:
            weights[key] = np.array(7) if tensor.ndim == 0 else values / 2 + 0.4
    return weights


def embed(spec, weights, pixels):
    backbone = empty_backbone(spec).eval()
    backbone.load_state_dict({key: torch.tensor(w) for key, w in weights.items()}, assign=True)
    with torch.no_grad():
        return backbone(scaled(pixels, spec.input_std)).numpy()


def distance(found, expected):
    """The worst distance between rows, as a share of their length."""
    assert found.shape == expected.shape
    # A network that is hardly trained can give values whose squares overflow float32.
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.max(np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
