"""Write a model in another format, and keep the result only if it gives the same embeddings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.open import Source
from oneflow_face.errors import JobError, UserError
from oneflow_face.inference.embed import Embed
from oneflow_face.inference.model import model_from_weights, open_model, weight_shapes
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.models.registry import network_named
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights, check_finite
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_destination, local_path
from oneflow_face.weights.foreign.oneflow_folder import (
    is_plain_oneflow_folder,
    write_oneflow_folder,
)
from oneflow_face.weights.foreign.onnx_graph import require_onnx
from oneflow_face.weights.foreign.torch_weights import write_torch_weights
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.open import (
    choose_model,
    is_onnx,
    model_files,
    open_weights,
    require_model,
)
from oneflow_face.weights.source import ModelSource

TOLERANCE = 1e-3
"""The largest distance between two embeddings of one image, as a share of their length."""
_ROUNDING = 1e-6

_SUFFIXES = {
    ".onnx": "onnx",
    ".pt": "arcface_torch",
    ".pth": "arcface_torch",
    ".safetensors": "safetensors",
}


def export_model(
    source: ModelSource,
    out: Path,
    *,
    file_format: str | None = None,
    overwrite: bool = False,
    calibration: Source | None = None,
) -> dict[str, Any]:
    """Write the model to `out`, and return the command's result. `calibration` asks for int8."""
    out = local_path(out)
    file_format = _choose_format(out, file_format)
    if calibration and file_format != "onnx":
        raise UserError(f"--int8 writes ONNX, and {out} is {file_format}. End OUT in .onnx.")
    model = require_model(source.path)
    chosen = choose_model(model)
    inputs = model_files(chosen.path)
    inputs += [calibration.path, *calibration.sidecars] if calibration else []
    if file_format == "oneflow" and out.is_dir() and not is_plain_oneflow_folder(out):
        raise UserError(f"{out} is a folder that `export` did not write. Choose another name.")
    check_destination(out, inputs=inputs, overwrite=overwrite, folder=file_format == "oneflow")
    out.parent.mkdir(parents=True, exist_ok=True)
    if calibration and is_onnx(model):
        facts = _quantise_onnx(source.at(model), out, calibration)
    else:
        spec, weights = open_weights(source.at(chosen.path))
        check_finite(weights, model)
        embed = model_from_weights(spec, weights, model, device="cpu").embed
        write = partial(_write_checked, spec, weights, embed, model, file_format, chosen.step)
        with atomic.replacing(out) as temporary:
            if calibration:
                from oneflow_face.export.int8 import read_calibration, write_int8

                images = read_calibration(calibration, spec.image_size)
                with atomic.scratch(out) as fp32:
                    facts = write(fp32) | {"int8": write_int8(ModelSource(fp32), temporary, images)}
            else:
                facts = write(temporary)
            _remove_old_folder(out)
    return {"path": str(out), "format": file_format, "step": chosen.step, **facts}


def _write_checked(
    spec: ModelSpec,
    weights: Weights,
    embed: Embed,
    model: Path,
    file_format: str,
    step: int | None,
    path: Path,
) -> dict[str, Any]:
    images = _test_images(spec.image_size)
    expected = embed(images).astype(np.float64)
    check_finite({"the embedding": expected}, model)
    if np.linalg.norm(expected - expected[0]) <= _ROUNDING * np.linalg.norm(expected):
        raise UserError(
            f"{model} gives the same embedding for different images, so its export could not be "
            "checked. Use weights that are trained, and have not collapsed."
        )
    # Only our own file has a place for the step.
    writers = _WRITERS | {"safetensors": partial(save_model, step=step)}
    counts = writers[file_format](path, spec, weights) or {}
    difference = _difference(_reopen(path, file_format, spec), images, expected)
    if not difference <= TOLERANCE:
        raise JobError(
            f"the exported embeddings differ from those of {model} by {difference:.2g} of "
            f"their length, and the limit is {TOLERANCE:g}, so nothing was written. "
            "Check with `oneflow-face eval` that the model has not diverged."
        )
    sizes = {"image_size": spec.image_size, "embedding_size": spec.embedding_size}
    return {"network": spec.network, **sizes, "difference": difference, **counts}


def _quantise_onnx(source: ModelSource, out: Path, calibration: Source) -> dict[str, Any]:
    """Quantise an ONNX file's graph as it is, so that it may hold any network."""
    from oneflow_face.export.int8 import read_calibration, write_int8

    model = open_model(source, "cpu")
    images = read_calibration(calibration, model.image_size)
    with atomic.replacing(out) as temporary:
        int8 = write_int8(source, temporary, images)
    sizes = {"image_size": model.image_size, "embedding_size": model.embedding_size}
    return {"network": None, **sizes, "difference": None, "int8": int8}


def _choose_format(out: Path, asked: str | None) -> str:
    by_suffix = _SUFFIXES.get(out.suffix.lower())
    chosen = asked or by_suffix or ""
    if chosen not in _WRITERS:
        found = f"--format {asked} is unknown" if asked else f"{out} does not show its format"
        raise UserError(
            f"{found}. End OUT in {', '.join(_SUFFIXES)}, "
            f"or give one of --format {', '.join(_WRITERS)}."
        )
    if by_suffix not in (None, chosen):
        raise UserError(f"{out} is named like {by_suffix}, but --format is {chosen}. Change one.")
    if chosen == "onnx":
        require_onnx("onnxscript")
    return chosen


def _remove_old_folder(out: Path) -> None:
    """Move an old folder away whole, since a rename cannot replace one that has files."""
    if out.is_dir():
        with atomic.scratch(out) as old:
            out.rename(old)


def _write_onnx(path: Path, spec: ModelSpec, weights: Weights) -> dict[str, int]:
    from oneflow_face.export.onnx_file import write_onnx

    # The insightface package reads no metadata and always divides by 127.5.
    return write_onnx(path, replace(spec, input_std=INPUT_MEAN), _with_usual_input(spec, weights))


def _write_arcface_torch(path: Path, spec: ModelSpec, weights: Weights) -> None:
    network = network_named(spec.network)
    usual_end = (spec.fc_type == "GDC") == (network.fc_type == "GDC")
    if not (network.in_arcface_torch and usual_end and spec.image_size == 112):
        end = f" with fc_type {spec.fc_type}" if spec.fc_type else ""
        raise UserError(
            f"arcface_torch has no {spec.network}{end} at {spec.image_size} pixels. It has ResNets "
            "with E or FC, mbf and mbf_large with GDC, and ViTs, all at 112. "
            "Export to ONNX instead."
        )
    _refuse_other_mean(spec, "arcface_torch")
    weights = _with_usual_eps(spec, _with_usual_input(spec, weights))
    write_torch_weights(path, _with_prelu(spec, weights))


def _write_oneflow(path: Path, spec: ModelSpec, weights: Weights) -> None:
    if not network_named(spec.network).family.on_oneflow or spec.image_size % 16:
        raise UserError(
            f"{spec.network} at {spec.image_size} pixels cannot be told from a OneFlow folder, "
            "which holds a ResNet or MobileFaceNet at a multiple of 16. Export to ONNX instead."
        )
    _refuse_other_mean(spec, "a OneFlow folder")
    write_oneflow_folder(path, _with_usual_eps(spec, _with_usual_input(spec, weights)))


def _refuse_other_mean(spec: ModelSpec, reader: str) -> None:
    if spec.input_mean != INPUT_MEAN:
        raise UserError(
            f"this model pads images with the pixel value {spec.input_mean:g}, as MagFace's do, "
            f"and {reader} has no way to: it would pad with {INPUT_MEAN} and give other "
            "embeddings. Export to ONNX or .safetensors, or distil it with teacher=MODEL."
        )


_WRITERS: dict[str, Callable[[Path, ModelSpec, Weights], dict[str, int] | None]] = {
    "onnx": _write_onnx,
    "arcface_torch": _write_arcface_torch,
    "oneflow": _write_oneflow,
    "safetensors": save_model,
}
"""The writer of each format. A writer may return counts for the result."""


# Other programs assume a network's usual constants. The functions below change the weights so that
# they give the same embeddings with those constants.


def _with_usual_input(spec: ModelSpec, weights: Weights) -> Weights:
    """Rescale the first convolution, so that the model takes `(x - 127.5) / 127.5`."""
    if spec.input_std == INPUT_MEAN:
        return weights
    key = network_named(spec.network).family.first_conv
    scaled = weights[key] * np.float32(INPUT_MEAN / spec.input_std)
    return weights | {key: scaled}


def _with_usual_eps(spec: ModelSpec, weights: Weights) -> Weights:
    """Return the weights for the network's usual epsilons. The running variances absorb them."""
    usual = replace(spec, bn_eps=0.0, embedding_bn_eps=0.0)
    shifted = dict(weights)
    for key, variance in weights.items():
        if key in ("features.running_var", "features.layers.3.running_var"):
            shifted[key] = variance + np.float32(spec.embedding_bn_eps - usual.embedding_bn_eps)
        elif key.endswith(".running_var"):
            shifted[key] = variance + np.float32(spec.bn_eps - usual.bn_eps)
    return shifted


def _with_prelu(spec: ModelSpec, weights: Weights) -> Weights:
    """Return the weights with each ReLU as a PReLU whose slopes are zero."""
    return {
        key: weights[key] if key in weights else np.zeros(shape, np.float32)
        for key, shape in weight_shapes(replace(spec, activation="prelu")).items()
    }


def _reopen(path: Path, file_format: str, spec: ModelSpec) -> Embed:
    if file_format == "onnx":
        return OnnxEmbedder(ModelSource(path), "cpu")
    return open_model(ModelSource(path, spec.network), "cpu").embed


def _test_images(size: int) -> np.ndarray:
    """Draw pure red, which would show swapped colours, and five random patchworks."""
    side = -(-size // 4)
    coarse = np.random.default_rng(0).integers(0, 256, (6, side, side, 3), np.uint8)
    coarse[0] = (255, 0, 0)
    return coarse.repeat(4, axis=1).repeat(4, axis=2)[:, :size, :size]


def _difference(embed: Embed, images: np.ndarray, expected: np.ndarray) -> float:
    """Measure the worst relative distance, over a batch of one and a batch of the rest."""
    found = np.concatenate([embed(images[:1]), embed(images[1:])])
    lengths = np.maximum(np.linalg.norm(expected, axis=1), np.finfo(np.float32).tiny)
    return float(np.max(np.linalg.norm(found - expected, axis=1) / lengths))
