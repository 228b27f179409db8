"""The ONNX file: a free batch, and metadata that says how to prepare the input."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir

from oneflow_face import __version__
from oneflow_face.errors import UserError
from oneflow_face.export.folding import simplify
from oneflow_face.export.standard import with_usual_input
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights

INPUT, OUTPUT = "data", "embedding"
METADATA_VERSION = 1
_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2_100_000_000  # A protobuf message holds 2 GiB, and the graph needs some.


def write_onnx(path: Path, spec: ModelSpec, weights: Weights) -> dict[str, int]:
    """Write the file, and count what was folded and zeroed."""
    size = sum(array.nbytes for array in weights.values())
    if size > _MOST_BYTES:
        raise UserError(
            f"{spec.network} has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{_MOST_BYTES / 1e9:.1f}. Export it as .safetensors or .pt."
        )
    # The insightface package reads no metadata and always divides by 127.5.
    spec, weights = with_usual_input(spec, weights)
    with _quietly():
        model = _trace(spec, weights)
        counts = simplify(model)
    _describe(model, spec)
    path.write_bytes(ir.to_proto(model).SerializeToString())
    return counts


def _trace(spec: ModelSpec, weights: Weights) -> ir.Model:
    """Every node's name starts with `node_`, so insightface never takes one for input scaling."""
    backbone = build_backbone(spec).eval()
    backbone.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    try:
        program = torch.onnx.export(
            backbone,
            (torch.zeros(2, 3, spec.image_size, spec.image_size),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch.onnx.export cannot follow {spec.network} ({cause}). In evaluation, it must use "
            "only operators that ONNX has, take any batch size, and not branch on values."
        ) from error
    assert program is not None
    return program.model


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _describe(model: ir.Model, spec: ModelSpec) -> None:
    # The exporter's own notes hold paths and source lines, and need a newer IR version.
    graph = model.graph
    values = [value for node in graph.all_nodes() for value in node.outputs]
    parts: list[Any] = [graph, *graph.all_nodes(), *graph.inputs, *graph.initializers.values()]
    for part in parts + values:
        part.metadata_props.clear()
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = "oneflow-face", __version__
    metadata = {
        "metadata_version": METADATA_VERSION,
        "network": spec.network,
        "embedding_size": spec.embedding_size,
        "image_size": spec.image_size,
        "layout": "NCHW",
        "colour_order": "RGB",
        "input_mean": INPUT_MEAN,
        "input_std": spec.input_std,
    }
    model.metadata_props.update({key: str(value) for key, value in metadata.items()})
