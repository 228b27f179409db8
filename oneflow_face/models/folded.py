"""Restore a ResNet's BatchNorms that an exporter folded into the layers before them.

A restored BatchNorm only scales and shifts. Training would normalise by the batch instead and so
change the function, unless the layer first gets the statistics of its real input.
"""

from collections.abc import Mapping

import numpy as np

from oneflow_face.models.registry import IRESNET, network_named
from oneflow_face.models.spec import ModelSpec, Weights

_FIELDS = ("weight", "bias", "running_mean", "running_var")
_LAYER_BEFORE = {"bn1": "conv1", "bn2": "conv1", "bn3": "conv2", "1": "0", "features": "fc"}


def folded_norm(name: str, shift: np.ndarray, eps: float) -> Weights:
    """Return the weights of a BatchNorm that only adds `shift`."""
    ones = np.ones_like(shift, np.float32)
    return _norm(name, ones, shift, 0 * ones, ones - np.float32(eps))


def folded_norms(spec: ModelSpec, weights: Weights) -> list[str]:
    """List the restored BatchNorms. Their variance is 1 - eps, while an untrained one has 1."""
    if network_named(spec.network).family != IRESNET:
        return []
    names = (key.removesuffix(".running_var") for key in weights if key.endswith(".running_var"))
    return [
        name
        for name in names
        if not np.any(weights.get(f"{name}.running_mean", 1))
        and np.abs(weights[f"{name}.running_var"] + _eps(spec, name) - 1).max() < 3e-7
    ]


def with_statistics(
    spec: ModelSpec, weights: Weights, statistics: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Weights:
    """Give the restored BatchNorms their inputs' mean and variance, and keep the function.

    Folding leaves filters of any norm, and an SGD step rotates a filter in proportion to
    1 / norm^2. So each filter is rescaled to norm 1, near where weight decay leaves it.
    """
    weights = dict(weights)
    for name in sorted(statistics, key=lambda name: name == "features"):
        mean, variance = statistics[name]
        gain, shift = (weights[f"{name}.{field}"].astype(np.float64) for field in _FIELDS[:2])
        shift, lengths = shift + gain * mean, np.ones_like(gain)
        if layer := _layer_before(spec, name):
            filters = weights[f"{layer}.weight"]
            lengths = np.linalg.norm(filters.reshape(len(gain), -1).astype(np.float64), axis=1)
            lengths[lengths == 0] = 1
            for key in {f"{layer}.weight", f"{layer}.bias"} & weights.keys():
                weights[key] = (weights[key].T / lengths).T.astype(np.float32, order="C")
        mean, variance = mean / lengths, variance / lengths**2
        gain = gain * lengths * np.sqrt(variance + _eps(spec, name))
        if name == "bn2" and "features" in statistics:
            # Both were folded into the linear layer, which gets back its input of unit scale.
            matrix = weights["fc.weight"]
            positions = matrix.shape[1] // len(gain)
            bias = weights["fc.bias"] + matrix @ shift.repeat(positions)
            weights["fc.bias"] = bias.astype(np.float32)
            weights["fc.weight"] = matrix * np.float32(gain.repeat(positions))
            gain, shift = np.ones_like(gain), np.zeros_like(gain)
        weights |= _norm(name, gain, shift, mean, variance)
    return weights


def _layer_before(spec: ModelSpec, name: str) -> str | None:
    owner, dot, last = name.rpartition(".")
    if name == "bn2":
        return "gdc" if spec.fc_type == "GDC" else None
    return None if owner and last == "bn1" else owner + dot + _LAYER_BEFORE[last]


def _eps(spec: ModelSpec, name: str) -> float:
    return spec.embedding_bn_eps if name == "features" else spec.bn_eps


def _norm(name: str, *arrays: np.ndarray) -> Weights:
    pairs = zip(_FIELDS, arrays, strict=True)
    return {f"{name}.{field}": np.asarray(array, np.float32) for field, array in pairs}
