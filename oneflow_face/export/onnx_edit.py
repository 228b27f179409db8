"""Changes to an ONNX model that leave its network alone: its input, its notes and its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oneflow_face import __version__
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.errors import UserError
from oneflow_face.export.input_options import Scaling
from oneflow_face.models.spec import INPUT_MEAN
from oneflow_face.weights.foreign.onnx_input import ImageInput
from oneflow_face.weights.onnx_metadata import (
    CHECKSUM_KEY,
    METADATA_VERSION,
    PRODUCER,
    weights_checksum,
)

MOST_BYTES = 2_100_000_000
"""A protobuf message holds 2 GiB, and the graph needs some."""
_NOTES = ("doc_string", "metadata_props", "training_info")


def load_whole(path: Path, files: list[Path]) -> Any:
    """Load a model with its external data, which lies in `files`."""
    if (size := sum(file.stat().st_size for file in files)) > MOST_BYTES:
        raise UserError(
            f"{path} has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{MOST_BYTES / 1e9:.1f}. Use it as it is."
        )
    return onnx.load(path, format="protobuf")


def fix_image_size(model: Any, image: ImageInput) -> None:
    declared = next(each for each in model.graph.input if each.name == image.name)
    sides = declared.type.tensor_type.shape.dim
    for side in sides[1:3] if image.channels_last else sides[2:]:
        if side.dim_value != image.size:
            side.dim_value = image.size
            del model.graph.value_info[:]  # These shapes may be those of another size.


def take_usual_input(model: Any, image: ImageInput, scaling: Scaling, *, bgr: bool) -> None:
    """Start the graph with the step from `(x - 127.5) / 127.5` to the network's own scaling.

    In the graph, that step is also right for the readers that know no metadata.
    """
    mean, std = (np.array(each[::-1] if bgr else each) for each in (scaling.mean, scaling.std))
    steps = [("Mul", "factor", INPUT_MEAN / std), ("Add", "shift", (INPUT_MEAN - mean) / std)]
    graph, shape = model.graph, (1, 1, 1, 3) if image.channels_last else (1, 3, 1, 1)
    _rename_input(graph, image.name, "usual_input/shifted")
    value = image.name
    results = ("usual_input/scaled", "usual_input/shifted")
    for place, ((operator, role, numbers), result) in enumerate(zip(steps, results, strict=True)):
        name = f"usual_input/{role}"
        constant = numpy_helper.from_array(numbers.reshape(shape).astype(image.dtype), name)
        graph.initializer.append(constant)
        if model.ir_version < 4:  # Such files must list their weights as inputs too.
            graph.input.append(helper.make_tensor_value_info(name, constant.data_type, shape))
        node = helper.make_node(operator, [value, name], [result], f"usual_input/{operator}")
        graph.node.insert(place, node)
        value = result


def _rename_input(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_input(attribute.g, old, new)


def describe(model: Any, facts: Mapping[str, object], image_size: int) -> None:
    """Replace all of a model's notes and metadata with `facts`, and what every export records."""
    _remove_notes(model)
    model.graph.name, model.domain = "main_graph", ""
    model.producer_name, model.producer_version = PRODUCER, __version__
    for tensor in model.graph.initializer:
        if tensor.float_data:  # The checksum covers only raw data.
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    metadata = {
        "metadata_version": METADATA_VERSION,
        "version": __version__,
        **facts,
        "landmark_template": json.dumps((TEMPLATE * (image_size / 112)).round(4).tolist()),
        CHECKSUM_KEY: weights_checksum(model),
    }
    texts = {key: str(value) for key, value in metadata.items() if value is not None}
    helper.set_model_props(model, texts)


def _remove_notes(message: Any) -> None:
    """Clear the free text at every depth, where exporters leave paths and source lines."""
    for field in message.DESCRIPTOR.fields:
        if field.name in _NOTES:
            message.ClearField(field.name)
        elif field.message_type:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                for each in value:
                    _remove_notes(each)
            elif message.HasField(field.name):
                _remove_notes(value)
