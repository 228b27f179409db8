"""Make an ONNX file ready to ship: describe its input, quantise it, and measure its thresholds."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.errors import UserError
from oneflow_face.evaluation.thresholds import measure_thresholds
from oneflow_face.export import onnx_edit
from oneflow_face.export.check import TOLERANCE, check_difference, probe_images
from oneflow_face.export.input_options import Scaling, as_text
from oneflow_face.export.request import ExportOptions
from oneflow_face.inference.framing import MeanFace
from oneflow_face.inference.model import Model
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.system import atomic
from oneflow_face.weights.foreign.onnx_graph import Graph
from oneflow_face.weights.foreign.onnx_input import USUAL, implied_scaling
from oneflow_face.weights.onnx_metadata import (
    THRESHOLDS_KEY,
    Threshold,
    Thresholds,
    function_checksum,
    threshold_fields,
)
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

_INHERITED = (
    "network",
    "step",
    "dataset_fingerprint",
    "quantisation",
    "trained_mean",
    "trained_std",
)
_INPUT = ("input_type", "layout", "colour_order", "input_mean", "input_std")
_COARSE_TOLERANCE = 0.1
"""In 8 or 16 bits, a scaling that is computed in another order changes how values round."""


def write_release(
    source: ModelSource,
    path: Path,
    options: ExportOptions,
    *,
    origin: Path,
    provenance: Mapping[str, object],
    images: np.ndarray | None = None,
) -> dict[str, Any]:
    """Write the ONNX file `source` to `path`, and return fields for the command's result.

    Messages name `origin`, the user's model. `images` are those of `options.calibration`, if they
    have been read.
    """
    graph, scaling = Graph(source.path), options.scaling
    with _naming(origin, source.path):
        _check_description(source, graph, scaling)
        stated = None if scaling is None else (np.array(scaling.mean), np.array(scaling.std))
        before = OnnxEmbedder(source, "cpu", image_size=options.image_size, scaling=stated)
        model = onnx_edit.load_whole(source.path, [source.path, *graph.external_files()])
    inherited = {key: text for key, text in graph.own_metadata.items() if key in _INHERITED}
    facts = inherited | dict(provenance) | _settle_input(model, graph, before, scaling)
    _refuse_training_set(options, facts.get("dataset_fingerprint"))
    if foreign := sorted(graph.metadata.keys() - graph.own_metadata.keys() - facts.keys()):
        log.info("Metadata that could name someone is left out: %s.", ", ".join(foreign))
    _write(model, facts, before.image_size, path)
    with _naming(origin, path):
        after = OnnxEmbedder(ModelSource(path), "cpu")
    probes = probe_images(after.image_size)
    limit = _COARSE_TOLERANCE if scaling and _is_coarse(model) else TOLERANCE
    result: dict[str, Any] = {
        "network": facts.get("network"),
        "image_size": after.image_size,
        "embedding_size": after.embedding_size,
        "input": {key: facts[key] for key in _INPUT},
        "difference": check_difference(after, probes, before(probes), origin, limit),
    }
    if options.calibration:
        from oneflow_face.export.int8 import read_calibration, write_int8

        if images is None:
            images = read_calibration(options.calibration, after.image_size)
        with atomic.scratch(path) as int8, _naming(origin, path):
            result["int8"] = write_int8(ModelSource(path), int8, images)
            model = onnx.load(int8, format="protobuf")
        _write(model, facts | {"quantisation": "int8"}, after.image_size, path)
        after = OnnxEmbedder(ModelSource(path), "cpu")
    if thresholds := _thresholds(model, after, before.thresholds, options):
        model.metadata_props.add(key=THRESHOLDS_KEY, value=thresholds.model_dump_json())
        path.write_bytes(model.SerializeToString())
    if "int8" in result:
        result["int8"]["bytes"] = path.stat().st_size
    return result | threshold_fields(thresholds)


def _write(model: Any, facts: Mapping[str, object], image_size: int, path: Path) -> None:
    onnx_edit.describe(model, facts, image_size)
    path.write_bytes(model.SerializeToString())


def _check_description(source: ModelSource, graph: Graph, scaling: Scaling | None) -> None:
    """Refuse the options that the file contradicts."""
    path = source.path
    if source.bgr is False and graph.metadata.get("colour_order", "").upper() == "BGR":
        raise UserError(f"{path} records that it takes BGR. Leave out --rgb.")
    if scaling is None:
        return
    if "trained_mean" in graph.own_metadata:
        raise UserError(
            f"{path} was exported with --input-mean and --input-std, which its graph now applies. "
            "Leave them out, or export the original file."
        )
    if "step" in graph.own_metadata and not scaling.equals(USUAL):
        raise UserError(
            f"{path} comes from a run of this program, and records the scaling that it was trained "
            "with. Leave out --input-mean and --input-std."
        )
    if (implied := implied_scaling(graph)) and not scaling.equals(implied):
        raise UserError(
            f"{path} scales its input by itself, so it needs (x - {implied[0]:g}) / "
            f"{implied[1]:g}, and would be scaled twice. Leave out --input-mean and --input-std."
        )


def _settle_input(
    model: Any, graph: Graph, embedder: OnnxEmbedder, scaling: Scaling | None
) -> dict[str, object]:
    """Give the model a fixed size and one scaling for all colours, and return their metadata."""
    image, trained = embedder.input, {}
    onnx_edit.fix_image_size(model, image)
    if scaling is None:
        mean, std = embedder.mean, embedder.std
    elif scaling.equals(USUAL) or implied_scaling(graph):
        mean, std = scaling.mean[0], scaling.std[0]
    else:
        onnx_edit.take_usual_input(model, image, scaling, bgr=embedder.bgr)
        mean, std = USUAL
        trained = {"trained_mean": as_text(scaling.mean), "trained_std": as_text(scaling.std)}
    return {
        "embedding_size": embedder.embedding_size,
        "image_size": image.size,
        "layout": "NHWC" if image.channels_last else "NCHW",
        "input_type": np.dtype(image.dtype).name,
        "colour_order": "BGR" if embedder.bgr else "RGB",
        "input_mean": mean,
        "input_std": std,
        **trained,
    }


def _refuse_training_set(options: ExportOptions, fingerprint: object) -> None:
    for source in options.thresholds_from.sources if options.thresholds_from else ():
        images = source.open() if source.reader is OFRecordImages else None
        if isinstance(images, OFRecordImages) and images.fingerprint == fingerprint:
            raise UserError(
                f"the model was trained on {source.path}, so thresholds from it would not hold for "
                "other people. Give --thresholds-from a set of people that it has not seen."
            )


def _is_coarse(model: Any) -> bool:
    halves = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
    return halves or any("Quantize" in node.op_type for node in model.graph.node)


def _thresholds(
    model: Any, embedder: OnnxEmbedder, earlier: Thresholds | None, options: ExportOptions
) -> Thresholds | None:
    """Measure the finished model's thresholds, or keep the earlier ones if it computes the same."""
    if options.thresholds_from:
        mean_face = MeanFace(embedder)
        opened = Model(embedder.image_size, embedder.embedding_size, mean_face)
        measured = measure_thresholds(opened, options.thresholds_from, options.detector)
        points = [Threshold(**point) for point in measured.pop("thresholds")]
        strictest = max(point.threshold for point in points)
        return Thresholds(
            function_sha256=function_checksum(model),
            set=measured,
            points=points,
            mean_face=None if options.detector else mean_face.pixels(strictest).hex(),
        )
    if earlier and earlier.function_sha256 != function_checksum(model):
        log.warning(
            "The new file gives other embeddings, so the old thresholds are left out. Add "
            "--thresholds-from SET to measure its own."
        )
        return None
    return earlier


@contextmanager
def _naming(origin: Path, temporary: Path) -> Iterator[None]:
    """Put the user's name for the model in place of a temporary file's, in any message."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace(str(temporary), str(origin))) from error
