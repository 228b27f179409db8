"""The snapshots of the old oneflow_face: one folder for each variable, named `layer-field`.

There are two dialects, that of `insightface_train.py` (driven by flags) and that of `train.py`
(driven by a config file). They differ in some names and in the scale of the input.
"""

import logging
import math
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, read_tensor, tensor_folders
from oneflow_face.weights.foreign.snapshot_names import resnet_module, y1_module
from oneflow_face.weights.foreign.state_dict import identify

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


def is_snapshot(folder: Path) -> bool:
    return any(folder.glob("*-moving_mean/out"))


def read_snapshot(folder: Path, network: str | None) -> tuple[ModelSpec, Weights]:
    if not (folder / DONE_FILE).exists():
        log.warning("%s has no %s, so its save may have been cut short.", folder, DONE_FILE)
    is_y1 = (folder / "conv_1_conv2d-weight").is_dir()
    by_flags = _y1_is_by_flags(folder, network) if is_y1 else (folder / "conv0-weight").is_dir()
    bn_eps = _UNIT_EPS if is_y1 else _EPS

    weights: Weights = {}
    flat = {}
    for name, subfolder in tensor_folders(folder).items():
        layer, _, field = name.rpartition("-")
        if field not in _FIELDS or layer == _HEAD:
            continue
        module = y1_module(layer) if is_y1 else resnet_module(layer, by_flags)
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
    return identify(
        weights, network, folder, bn_eps=bn_eps, embedding_bn_eps=_EPS, input_std=input_std
    )


def _y1_is_by_flags(folder: Path, network: str | None) -> bool:
    """y1's names are the same in both. `train.py` calls it mbf, and saves under the loss's name."""
    return network != "mbf" and folder.resolve().parent.name not in _LOSSES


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
