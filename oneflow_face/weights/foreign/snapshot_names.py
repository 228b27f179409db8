"""The old oneflow_face's layer names, as ours. A name that is unknown stays as it is."""

import re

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


def resnet_module(layer: str, by_flags: bool) -> str:
    if found := re.fullmatch(r"stage(\d)_unit(\d+)_(\w+)", layer):
        return f"layer{found[1]}.{int(found[2]) - 1}.{_BLOCK_LAYERS.get(found[3], found[3])}"
    if layer.endswith("_relu1"):
        return layer.replace("_relu1", ".prelu")
    return (_RESNET_LAYERS_BY_FLAGS if by_flags else _RESNET_LAYERS).get(layer, layer)


def y1_module(layer: str) -> str:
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
