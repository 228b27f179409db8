"""An ONNX file in int8, made with onnxruntime, and how it compares with the fp32 one."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import onnx
from onnx import version_converter
from onnxruntime import quantization

from oneflow_face.data.datasets.open import Source
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.errors import JobError, UserError
from oneflow_face.export.channel_ranges import equalise_channels
from oneflow_face.export.quiet import quietly
from oneflow_face.inference.embed import embed_batches, unit
from oneflow_face.inference.onnx_embedder import CHECKSUM_KEY, OnnxEmbedder, weights_checksum
from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

LEAST_MEAN_COSINE, LEAST_COSINE = 0.98, 0.9
_FEWEST_IMAGES, _MOST_IMAGES = 12, 192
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
    """Quantise an ONNX file. Two images of three set the ranges, and the third is held out."""
    with quietly():  # The caller has opened the file, and logged its scaling.
        fp32 = OnnxEmbedder(source, "cpu")
    held_out, calibration = images[::3], np.delete(images, np.s_[::3], axis=0)
    model = onnx.load(source.path, format="protobuf")
    if any("Quantize" in node.op_type for node in model.graph.node):
        raise UserError(f"{source.path} is quantised already. Give the fp32 model.")
    fp32_bytes = model.ByteSize()
    model = _quantise(model, fp32, calibration, out)
    facts = {
        "colour_order": "BGR" if fp32.bgr else "RGB",
        "input_mean": str(fp32.mean),
        "input_std": str(fp32.std),
        "quantisation": "int8",
        CHECKSUM_KEY: weights_checksum(model),
    }
    onnx.helper.set_model_props(model, {e.key: e.value for e in model.metadata_props} | facts)
    out.write_bytes(model.SerializeToString())

    int8 = OnnxEmbedder(ModelSource(out), "cpu")
    cosines = (unit(fp32(held_out)) * unit(int8(held_out))).sum(1)
    mean, worst = float(cosines.mean()), float(cosines.min())
    if not (mean >= LEAST_MEAN_COSINE and worst >= LEAST_COSINE):
        raise JobError(
            f"the int8 model agrees badly with the fp32 one, so nothing was written. Their cosine "
            f"is {mean:.3f} on average and {worst:.3f} at worst, and must reach "
            f"{LEAST_MEAN_COSINE} and {LEAST_COSINE}. Calibrate on aligned faces, or keep fp32."
        )
    fp32_ms, int8_ms = _latencies([source.path, out], next(fp32.feeds(images[:1], 1)))
    return {
        "bytes": out.stat().st_size,
        "fp32_bytes": fp32_bytes,
        "latency_ms": int8_ms,
        "fp32_latency_ms": fp32_ms,
        "mean_cosine": mean,
        "min_cosine": worst,
        "calibration_images": len(calibration),
        "held_out_images": len(held_out),
    }


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self._feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def _quantise(model: Any, fp32: OnnxEmbedder, images: np.ndarray, out: Path) -> Any:
    try:
        with quietly(), tempfile.TemporaryDirectory() as folder:
            model = _prepared(model)
            equalise_channels(model, fp32.feeds(images, _BATCH))
            # Given the model itself, onnxruntime 1.20 loses its weights.
            onnx.save(model, prepared := Path(folder, "fp32.onnx"))
            quantization.quantize_static(
                prepared,
                out,
                _Reader(fp32.feeds(images, _BATCH)),
                op_types_to_quantize=["Conv", "Gemm", "MatMul"],
                nodes_to_exclude=_float_convolutions(model.graph),
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                # x86 CPUs without VNNI overflow on weights of all 8 bits.
                reduce_range=True,
                extra_options={
                    "MatMulConstBOnly": True,
                    "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
                },
            )
    except OSError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise UserError(f"onnxruntime cannot quantise this model ({error}). Keep fp32.") from error
    return onnx.load(out, format="protobuf")


def _prepared(model: Any) -> Any:
    """Raise the opset to one with per-channel scales, and name each node, so it can be excluded."""
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, 7)
    # Old files list their weights as inputs too, and onnxruntime then takes none for a constant.
    stored = {tensor.name for tensor in model.graph.initializer}
    for listed in [each for each in model.graph.input if each.name in stored]:
        model.graph.input.remove(listed)
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"node_{number}"
    return model


def _float_convolutions(graph: Any) -> list[str]:
    """Name the first and the depthwise convolutions, which gain least from int8 and lose most."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    convolutions = (node for node in graph.node if node.op_type == "Conv")
    return [node.name for node in convolutions if shapes.get(node.input[1], (0, 0))[1] in (1, 3)]


def _latencies(paths: list[Path], feed: dict[str, np.ndarray]) -> list[float]:
    """Time each file's median run on one thread, in ms. They take turns, to share other load."""
    sessions = [open_session(path, "cpu", 0, threads=1) for path in paths]
    runs = [partial(session.run, None, feed) for session in sessions]
    seconds = [[timeit(run, number=1) for run in runs] for _ in range(_TIMED_RUNS)]
    return (1000 * np.median(seconds, axis=0)).tolist()
