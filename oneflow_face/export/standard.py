"""The same function, restated for readers that assume the network's usual constants."""

from dataclasses import replace

import numpy as np

from oneflow_face.models.registry import network_named
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights


def with_usual_input(spec: ModelSpec, weights: Weights) -> tuple[ModelSpec, Weights]:
    """For input `(x - 127.5) / 127.5`. The first convolution absorbs the difference."""
    if spec.input_std == INPUT_MEAN:
        return spec, weights
    key = network_named(spec.network).family.first_conv
    scaled = weights[key] * np.float32(INPUT_MEAN / spec.input_std)
    return replace(spec, input_std=INPUT_MEAN), weights | {key: scaled}


def with_usual_eps(spec: ModelSpec, weights: Weights) -> tuple[ModelSpec, Weights]:
    """For the network's own BatchNorm epsilons. The running variances absorb the difference."""
    usual = replace(spec, bn_eps=0.0, embedding_bn_eps=0.0)
    shifted = dict(weights)
    for key, variance in weights.items():
        if key in ("features.running_var", "features.layers.3.running_var"):
            shifted[key] = variance + np.float32(spec.embedding_bn_eps - usual.embedding_bn_eps)
        elif key.endswith(".running_var"):
            shifted[key] = variance + np.float32(spec.bn_eps - usual.bn_eps)
    return usual, shifted


def with_prelu(spec: ModelSpec, weights: Weights) -> tuple[ModelSpec, Weights]:
    """For PReLU, which is ReLU when its slopes are zero."""
    if spec.activation == "prelu":
        return spec, weights
    import torch

    from oneflow_face.models.build import build_backbone

    spec = replace(spec, activation="prelu")
    with torch.device("meta"):
        wanted = build_backbone(spec).state_dict()
    return spec, {
        key: weights[key] if key in weights else np.zeros(tensor.shape, np.float32)
        for key, tensor in wanted.items()
    }
