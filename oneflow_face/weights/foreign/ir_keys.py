"""The IR ResNets of AdaFace and CVLface. They are ours, with the layers numbered and not named."""

import re

import numpy as np

from oneflow_face.models.folded import folded_norm
from oneflow_face.models.spec import Weights
from oneflow_face.weights.foreign.state_dict import not_built_in
from oneflow_face.weights.source import ModelSource

MARKER = "input_layer.0.weight"

_EPS = 1e-5
_ENDS = {
    "input_layer.0": "conv1",
    "input_layer.1": "bn1",
    "input_layer.2": "prelu",
    "output_layer.0": "bn2",
    "output_layer.3": "fc",
    "output_layer.4": "features",
}
_BLOCK = {
    **{f"res_layer.{i}": name for i, name in enumerate(("bn1", "conv1", "bn2", "prelu", "conv2"))},
    "res_layer.5": "bn3",
    "shortcut_layer.0": "downsample.0",
    "shortcut_layer.1": "downsample.1",
}


def from_ir_keys(weights: Weights, source: ModelSource) -> Weights:
    """Rename IR keys to ours. An unknown key stays, and is listed when the weights are checked."""
    _refuse_variants(weights, source)
    names, stage, index, number = dict(_ENDS), 1, 0, 0
    while f"body.{number}.res_layer.1.weight" in weights:
        if number and f"body.{number}.shortcut_layer.0.weight" in weights:
            stage, index = stage + 1, 0
        names |= {f"body.{number}.{a}": f"layer{stage}.{index}.{b}" for a, b in _BLOCK.items()}
        index, number = index + 1, number + 1
    ours = subsampling_shortcut("layer1.0.downsample", len(weights[MARKER]), _EPS)
    if (mean := weights.get("output_layer.4.running_mean")) is not None:
        # Their last BatchNorm has no scale or shift.
        ours |= {"features.weight": np.ones_like(mean), "features.bias": np.zeros_like(mean)}
    for key, array in weights.items():
        layer, dot, field = key.rpartition(".")
        ours[names.get(layer, layer) + dot + field] = array
    return ours


def subsampling_shortcut(name: str, channels: int, eps: float) -> Weights:
    """Express a shortcut that takes every other pixel as our 1x1 convolution and BatchNorm."""
    identity = np.eye(channels, dtype=np.float32)[:, :, None, None]
    return {f"{name}.0.weight": identity} | folded_norm(f"{name}.1", np.zeros(channels), eps)


def _refuse_variants(weights: Weights, source: ModelSource) -> None:
    if any(re.match(r"body\.0\.res_layer\.(se_block|\d\.fc1)\.", key) for key in weights):
        raise not_built_in("an IR-SE network, with squeeze-and-excitation blocks", source)
    if "body.0.res_layer.7.weight" in weights:
        raise not_built_in("an IR network with bottleneck blocks, such as IR-152", source)
    if "body.0.res_layer.3.weight" in weights and "body.0.res_layer.2.bias" not in weights:
        raise not_built_in("an IR network with no BatchNorm between a block's convolutions", source)
