"""The input that anyone's ONNX file expects: its layout, size, colours and scaling."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import INPUT_MEAN
from oneflow_face.weights.foreign.onnx_graph import Graph
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

USUAL, RAW, FRACTIONS = (INPUT_MEAN, INPUT_MEAN), (0.0, 1.0), (0.0, 255.0)
"""Each is a mean and a std, for pixel values from 0 to 255."""
MAX_IMAGE_SIZE = 2048
_TYPES = {"FLOAT": np.float32, "FLOAT16": np.float16, "UINT8": np.uint8}


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: type
    channels_last: bool
    batch: int | None
    """It is None where the file leaves it free."""
    size: int


def image_input(graph: Graph, size: int | None = None) -> ImageInput:
    """Describe the file's one input. `size` must agree with it, and fills in a free size."""
    from onnx import TensorProto, helper

    tensor = graph.inputs[0].type.tensor_type
    dtype = _TYPES.get(TensorProto.DataType.Name(tensor.elem_type))
    shape = [side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim]
    channels_last = shape[3:] == [3]
    sides = set(shape[1:3] if channels_last else shape[2:])
    fixed = {side for side in sides if side}
    has_colours = len(shape) == 4 and (shape[1] == 3) != channels_last
    if len(graph.inputs) != 1 or dtype is None or not has_colours or len(fixed) > 1:
        found = ", ".join(map(helper.printable_value_info, graph.inputs))
        raise UserError(
            f"{graph.path} takes {found}. Give a recognition model, with one float or uint8 input "
            "of shape (batch, 3, size, size) or (batch, size, size, 3)."
        )
    declared = next(iter(fixed), None)
    if size and declared and size != declared:
        raise UserError(f"{graph.path} takes only {declared} pixels. Leave out --image-size.")
    if not (size := size or declared):
        raise UserError(
            f"{graph.path} takes images of any size, and does not say which it was trained at. If "
            "it is a recognition model, write a copy that does, with `export` and --image-size."
        )
    if size > MAX_IMAGE_SIZE:
        raise UserError(f"{graph.path} takes {size} pixels, and the limit is {MAX_IMAGE_SIZE}.")
    return ImageInput(graph.inputs[0].name, dtype, channels_last, shape[0], size)


def takes_bgr(source: ModelSource, metadata: dict[str, str]) -> bool:
    """Take the colour order from the file's metadata, or else from the user."""
    stated = metadata.get("colour_order", "").upper()
    if source.bgr and stated == "RGB":
        raise UserError(f"{source.path} records that it takes RGB. Leave out {source.options.bgr}.")
    return source.bgr or stated == "BGR"


def input_scaling(graph: Graph) -> tuple[float, float]:
    """Return the mean and std by which the caller must scale pixels from 0 to 255."""
    stated = _stated_scaling(graph)
    if _takes_bytes(graph):
        if stated not in (None, RAW):
            raise UserError(
                f"{graph.path} takes uint8, which cannot hold the scaling that its metadata "
                "states. If it takes pixel values as they are, `export` it with --input-mean 0 "
                "--input-std 1."
            )
        return RAW
    if stated:
        return stated
    mean, std = implied_scaling(graph) or (RAW if _named_as_scaling(graph) else USUAL)
    log.info("%s records no input scaling, so it gets (x - %g) / %g.", graph.path, mean, std)
    return mean, std


def implied_scaling(graph: Graph) -> tuple[float, float] | None:
    """Return the only scaling that makes sense, if the graph scales its input by itself."""
    factor, shift, _ = graph.own_scaling(through_moves=True)
    zero = np.mean(-shift / factor)
    if _takes_bytes(graph):
        return RAW
    if 0.2 < zero < 0.8 and factor.min() > 1:
        return FRACTIONS
    return RAW if zero > 10 or factor.max() < 0.1 else None


def _takes_bytes(graph: Graph) -> bool:
    from onnx import TensorProto

    return graph.inputs[0].type.tensor_type.elem_type == TensorProto.UINT8


def _named_as_scaling(graph: Graph) -> bool:
    """Apply the rule of the insightface package, which goes by the first nodes' names alone."""
    names = [node.name for node in graph.model.graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    return subtracts and any(name.startswith(("Mul", "_mul")) for name in names)


def _stated_scaling(graph: Graph) -> tuple[float, float] | None:
    texts = [graph.metadata.get(key, "") for key in ("input_mean", "input_std")]
    if not any(texts):
        return None
    try:
        mean, std = map(float, texts)
    except ValueError:
        mean = std = math.nan
    if not (math.isfinite(mean) and 0 < std < math.inf):
        raise UserError(
            f"{graph.path} states input_mean {texts[0][:80]!r} and input_std {texts[1][:80]!r}, "
            "which are not one number each, with a std above 0. Write a copy that says what they "
            "mean, with `export` and --input-mean and --input-std."
        )
    return mean, std
