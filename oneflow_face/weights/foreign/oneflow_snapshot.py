"""The snapshots of the old oneflow_face: one folder for each variable, named `layer-field`.

There are two dialects, that of `insightface_train.py` (driven by flags) and that of `train.py`
(driven by a config file). They differ in some names and in the scale of the input.
"""

import logging
import math
import re
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, read_tensor, tensor_folders
from oneflow_face.weights.foreign.state_dict import identify
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

_FIELDS = {
    "weight": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "alpha": "weight",
}
_HEAD = "fc7"
_EPS, _UNIT_EPS = 2e-5, 1e-3
_LOSSES = ("softmax", "nsoftmax", "arcface", "cosface", "combined")
_NORM_AFTER = {"conv1": "bn2", "conv2": "bn3", "gdc": "bn2", "fc": "features", "0": "1", "2": "3"}

# The old layer names, as ours. A name that is unknown stays as it is.
_BLOCK_LAYERS = {"relu1": "prelu", "conv1sc": "downsample.0", "sc": "downsample.1"}
_RESNET_LAYERS = {
    "relu0": "prelu",
    "conv_6dw7_7_conv2d": "gdc",
    "conv_6dw7_7_batchnorm": "bn2",
    "pre_fc1": "fc",
    "fc1": "features",
}
_RESNET_LAYERS_BY_FLAGS = {**_RESNET_LAYERS, "conv0": "conv1", "bn0": "bn1", "bn1": "bn2"}

_Y1_LAYERS = {
    "bn1": "features.layers.0",
    "pre_fc1": "features.layers.2",
    "fc1": "features.layers.3",
}
_Y1_UNITS = {
    "conv_1": "layers.0",
    "conv_2_dw": "layers.1",
    "conv_6sep": "conv_sep",
    "conv_6dw7_7": "features.layers.0",
}
_UNIT_LAYERS = ("conv2d", "batchnorm", "relu")
_BOTTLENECK_UNITS = ("sep", "dw", "proj")


def is_snapshot(folder: Path) -> bool:
    return any(folder.glob("*-moving_mean/out"))


def read_snapshot(source: ModelSource) -> tuple[ModelSpec, Weights]:
    folder = source.path
    if not (folder / DONE_FILE).exists():
        raise UserError(
            f"{folder} has no {DONE_FILE}, so its save may have been cut short. Use an earlier "
            f"snapshot or, if you know that this one is whole, create the empty file {DONE_FILE}."
        )
    is_y1 = (folder / "conv_1_conv2d-weight").is_dir()
    by_flags = _y1_is_by_flags(source) if is_y1 else (folder / "conv0-weight").is_dir()
    bn_eps = _UNIT_EPS if is_y1 else _EPS

    weights: Weights = {}
    flat = {}
    for name, subfolder in tensor_folders(folder).items():
        layer, _, field = name.rpartition("-")
        if field not in _FIELDS or layer == _HEAD:
            continue
        module = _y1_module(layer) if is_y1 else _resnet_module(layer, by_flags)
        array = read_tensor(subfolder, needs_meta=False)
        if field == "weight" and array.ndim == 1:
            flat[module] = subfolder
        if field == "moving_variance" and layer in ("fc1", "features"):
            weights.setdefault(f"{module}.weight", np.ones_like(array))
        elif field == "moving_variance":
            # A spec has one epsilon for the body, and only its sum with the variance matters.
            array = array + ((_UNIT_EPS if layer.endswith("_batchnorm") else _EPS) - bn_eps)
        weights[f"{module}.{_FIELDS[field]}"] = array.ravel() if field == "alpha" else array
    for module, subfolder in flat.items():
        weights[f"{module}.weight"] = _unflatten(weights, module, subfolder)

    input_std = 128.0 if by_flags else 127.5
    log.info("Reading %s as an old snapshot, with input (x - 127.5) / %g.", folder, input_std)
    return identify(weights, source, bn_eps=bn_eps, embedding_bn_eps=_EPS, input_std=input_std)


def _y1_is_by_flags(source: ModelSource) -> bool:
    """Tell y1's dialects apart: only `train.py` calls it mbf, and saves under the loss's name."""
    return source.network != "mbf" and source.path.resolve().parent.name not in _LOSSES


def _resnet_module(layer: str, by_flags: bool) -> str:
    if found := re.fullmatch(r"stage(\d)_unit(\d+)_(\w+)", layer):
        return f"layer{found[1]}.{int(found[2]) - 1}.{_BLOCK_LAYERS.get(found[3], found[3])}"
    if layer.endswith("_relu1"):
        return layer.replace("_relu1", ".prelu")
    return (_RESNET_LAYERS_BY_FLAGS if by_flags else _RESNET_LAYERS).get(layer, layer)


def _y1_module(layer: str) -> str:
    unit, _, kind = layer.rpartition("_")
    if kind not in _UNIT_LAYERS:
        return _Y1_LAYERS.get(layer, layer)
    return f"{_y1_unit(unit)}.layers.{_UNIT_LAYERS.index(kind)}"


def _y1_unit(unit: str) -> str:
    found = re.fullmatch(r"(?:dconv_(\d)\d|res_(\d)_block(\d+))_conv_(sep|dw|proj)", unit)
    if not found:
        return _Y1_UNITS.get(unit, unit)
    halving, stack, index, kind = found.groups()
    # res_2, dconv_23, res_3 ... res_5 are layers 1, 2, 3 ... 7.
    bottleneck = (
        f"layers.{2 * int(halving) - 2}"
        if halving
        else f"layers.{2 * int(stack) - 3}.layers.{index}"
    )
    return f"{bottleneck}.layers.{_BOTTLENECK_UNITS.index(kind)}"


def _unflatten(weights: Weights, module: str, subfolder: Path) -> np.ndarray:
    """Shape a weight that has no `meta`. The BatchNorm after it gives the number of outputs."""
    flat = weights[f"{module}.weight"]
    owner, dot, name = module.rpartition(".")
    norm = "bn1" if module == "conv1" else owner + dot + _NORM_AFTER.get(name, "")
    outputs = len(weights.get(f"{norm}.running_mean", ()))
    try:
        rows = flat.reshape(outputs, -1)
        if module in ("fc", "features.layers.2"):
            return rows
        if module in ("gdc", "features.layers.0.layers.0"):
            side = math.isqrt(rows.shape[1])
        else:
            # No layer's width is a multiple of 9.
            side = 1 if rows.shape[1] % 9 else 3
        return flat.reshape(outputs, -1, side, side)
    except ValueError as error:
        raise UserError(
            f"{subfolder} has no meta, and its {flat.size} values do not fit the {outputs} "
            "channels of the BatchNorm after it. Copy the whole snapshot again."
        ) from error
