"""An ONNX file in int8, and how it compares with the fp32 one."""

import logging
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import version_converter

from oneflow_face.data.datasets.open import Source
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.errors import JobError, UserError
from oneflow_face.export.channel_ranges import Feed, equalise_channels
from oneflow_face.export.qdq import int8_layers, with_layers
from oneflow_face.export.quiet import quietly
from oneflow_face.export.sensitivity import choose_int8_layers
from oneflow_face.inference.embed import embed_batches, unit
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

LEAST_MEAN_COSINE, LEAST_COSINE = 0.98, 0.9
_FEWEST_IMAGES, _MOST_IMAGES = 12, 192
_MOST_SIZE = 0.49
"""Float layers may take the file to this share of the fp32 size: half, less room for metadata."""
_BATCH = 8
_PER_CHANNEL_OPSET = 13
_TIMED_RUNS = 15


def read_calibration(source: Source, size: int) -> np.ndarray:
    """Read distinct images, evenly spread through the source, as uint8 (n, size, size, 3)."""
    path, images = source.path, source.open()
    try:
        check_cropped(images, size, source.options)
    except UserError as error:
        raise UserError(f"{error} --detector is an option of `oneflow-face convert`.") from None
    rows = np.linspace(0, len(images) - 1, min(len(images), _MOST_IMAGES), dtype=np.int64)

    def leave_out(row: int, error: Exception) -> None:
        log.warning("Left out %s: %s", images.locate(row), error)

    loaded = embed_batches(np.copy, images.load, rows.tolist(), size, _BATCH, leave_out=leave_out)
    batches = list(loaded)
    different = {image.tobytes(): image for batch in batches for image in batch.views[0]}
    if len(different) < _FEWEST_IMAGES:
        raise UserError(
            f"{path} gives {len(different)} different images, and calibration needs at least "
            f"{_FEWEST_IMAGES}. Give about 200 aligned faces, like those that the model will see."
        )
    if resized := sum(batch.resized for batch in batches):
        log.info("%d calibration images are not %dx%d, and are resized.", resized, size, size)
    return np.stack(list(different.values()))


def write_int8(source: ModelSource, out: Path, images: np.ndarray) -> dict[str, Any]:
    """Quantise an ONNX file whose metadata describes its input, and copy that metadata.

    Two images of three set the ranges and choose the layers. The third is held out for the check.
    """
    with quietly():  # The caller has opened the file, and logged its scaling.
        fp32 = OnnxEmbedder(source, "cpu")
    held_out, calibration = images[::3], np.delete(images, np.s_[::3], axis=0)
    model = onnx.load(source.path, format="protobuf")
    if any("Quantize" in node.op_type for node in model.graph.node):
        raise UserError(f"{source.path} is quantised already. Give the fp32 model.")
    fp32_bytes = model.ByteSize()
    feeds = list(fp32.feeds(calibration, 1))
    model, float_share = _quantise(model, feeds, int(_MOST_SIZE * fp32_bytes), source.path)
    out.write_bytes(model.SerializeToString())

    int8 = OnnxEmbedder(ModelSource(out), "cpu")
    cosines = (unit(fp32(held_out)) * unit(int8(held_out))).sum(1)
    mean, worst = float(cosines.mean()), float(cosines.min())
    if not (mean >= LEAST_MEAN_COSINE and worst >= LEAST_COSINE):
        raise JobError(
            f"the int8 model agrees badly with the fp32 one, so nothing was written. Their cosine "
            f"is {mean:.3f} on average and {worst:.3f} at worst, and must reach "
            f"{LEAST_MEAN_COSINE} and {LEAST_COSINE} at no more than half the size. Calibrate on "
            "aligned faces, or keep fp32."
        )
    log.info("%.1f%% of the weights stay in float.", 100 * float_share)
    fp32_ms, int8_ms = _latencies([source.path, out], feeds[0])
    return {
        "bytes": out.stat().st_size,
        "fp32_bytes": fp32_bytes,
        "float_share": float_share,
        "latency_ms": int8_ms,
        "fp32_latency_ms": fp32_ms,
        "mean_cosine": mean,
        "min_cosine": worst,
        "calibration_images": len(calibration),
        "held_out_images": len(held_out),
    }


def _quantise(model: Any, feeds: list[Feed], most_bytes: int, path: Path) -> tuple[Any, float]:
    """Return the quantised ModelProto, and the share of its weights that stay in float."""
    try:
        model = _simplified(_upgraded(model))
        equalise_channels(model, feeds)
        if layers := int8_layers(model, feeds):
            layers = choose_int8_layers(model, layers, feeds, most_bytes)
    except (OSError, UserError):
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise UserError(f"this model cannot be quantised ({error}). Keep fp32.") from error
    if not layers:
        raise UserError(f"{path} has no dense convolution or linear layer in fp32 to quantise.")
    result = with_layers(model, layers)
    names = {tensor.name for tensor in model.graph.initializer}
    in_float = sum(np.prod(each.dims) for each in result.graph.initializer if each.name in names)
    return result, float(in_float / (in_float + sum(layer.weight_count for layer in layers)))


def _upgraded(model: Any) -> Any:
    """Raise the opset to one with per-channel scales."""
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, 7)
    # Old files list their weights as inputs too, and onnxruntime then takes none for a constant.
    stored = {tensor.name for tensor in model.graph.initializer}
    for listed in [each for each in model.graph.input if each.name in stored]:
        model.graph.input.remove(listed)
    return model


def _simplified(model: Any) -> Any:
    """Fold constants and BatchNorms, so that each layer's weight is an initializer.

    Exporters also leave weights in Constant nodes, or behind a Transpose or an Identity.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The higher levels bring in operators that only onnxruntime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "fp32.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        simple = onnx.load(path)
    # onnxruntime imports every domain that it knows, and other runtimes refuse those.
    domains = {"", *(node.domain for node in simple.graph.node)}
    for unused in [each for each in simple.opset_import if each.domain not in domains]:
        simple.opset_import.remove(unused)
    return simple


def _latencies(paths: list[Path], feed: Feed) -> list[float]:
    """Time each file's median run on one thread, in ms. They take turns, to share other load."""
    sessions = [open_session(path, "cpu", 0, threads=1) for path in paths]
    runs = [partial(session.run, None, feed) for session in sessions]
    seconds = [[timeit(run, number=1) for run in runs] for _ in range(_TIMED_RUNS)]
    return (1000 * np.median(seconds, axis=0)).tolist()
