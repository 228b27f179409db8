"""Write a model in another format, and keep the result only if it gives the same embeddings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.export.check import check_difference, probe_images
from oneflow_face.export.input_options import open_described
from oneflow_face.export.request import ExportOptions
from oneflow_face.inference.embed import Embed
from oneflow_face.inference.model import model_from_weights, open_model, weight_shapes
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.models.registry import network_named
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights, check_finite
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_destination, local_path
from oneflow_face.weights.checkpoint import read_manifest
from oneflow_face.weights.foreign.oneflow_folder import (
    is_plain_oneflow_folder,
    write_oneflow_folder,
)
from oneflow_face.weights.foreign.onnx_graph import Graph, require_onnx
from oneflow_face.weights.foreign.torch_weights import write_torch_weights
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.onnx_metadata import stated_step
from oneflow_face.weights.open import (
    checkpoint_of,
    choose_model,
    is_onnx,
    model_files,
    open_weights,
    require_model,
)
from oneflow_face.weights.source import ModelSource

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
    **asked: Any,
) -> dict[str, Any]:
    """Write the model to `out`, and return the command's result. `asked` are `ExportOptions`."""
    out, options = local_path(out), ExportOptions(**asked)
    file_format = _choose_format(out, file_format)
    if options.only_for_onnx and file_format != "onnx":
        option = options.only_for_onnx[0]
        raise UserError(f"{option} writes ONNX, and {out} is {file_format}. End OUT in .onnx.")
    model = require_model(source.path)
    chosen = choose_model(model)
    source, inputs = source.at(chosen.path), model_files(chosen.path) + options.inputs
    if file_format == "oneflow" and out.is_dir() and not is_plain_oneflow_folder(out):
        raise UserError(f"{out} is a folder that `export` did not write. Choose another name.")
    check_destination(out, inputs=inputs, overwrite=overwrite, folder=file_format == "oneflow")
    out.parent.mkdir(parents=True, exist_ok=True)
    step = stated_step(Graph(model).own_metadata) if is_onnx(model) else chosen.step
    with atomic.replacing(out) as temporary:
        if file_format == "onnx":
            facts = _export_onnx(source, model, step, options, temporary)
        else:
            spec, weights = open_described(source, options.image_size, options.scaling)
            facts = _write_checked(spec, weights, model, file_format, step, temporary)
            _remove_old_folder(out)
    return {"path": str(out), "format": file_format, "step": step, **facts}


def _export_onnx(
    source: ModelSource, model: Path, step: int | None, options: ExportOptions, path: Path
) -> dict[str, Any]:
    from oneflow_face.export.int8 import read_calibration
    from oneflow_face.export.onnx_release import write_release

    release = partial(write_release, path=path, options=options, origin=model)
    if _keeps_graph(source, options):
        if source.network is not None:
            raise UserError(f"{model} holds its own network. Leave out --network.")
        return release(source, provenance={})
    spec, weights = open_described(source, options.image_size, options.scaling)
    # Tracing is slow, so bad images are refused before it.
    images = read_calibration(options.calibration, spec.image_size) if options.calibration else None
    provenance = {
        "network": spec.network,
        "step": step,
        "dataset_fingerprint": _fingerprint(source),
    }
    with atomic.scratch(path) as traced:
        facts = _write_checked(spec, weights, model, "onnx", step, traced)
        released = release(ModelSource(traced), provenance=provenance, images=images)
    return facts | released | {"difference": max(facts["difference"], released["difference"])}


def _keeps_graph(source: ModelSource, options: ExportOptions) -> bool:
    """Tell whether an ONNX file is copied. With nothing else to do, a foreign ResNet is rebuilt."""
    if not is_onnx(source.path):
        return False
    if options.only_for_onnx or options.image_size or Graph(source.path).own_metadata:
        return True
    try:
        open_weights(replace(source, network=None))
    except UserError:
        return True
    return False


def _fingerprint(source: ModelSource) -> str | None:
    """Return the training set's fingerprint, if a checkpoint holds these very weights."""
    with suppress(UserError):
        if checkpoint := checkpoint_of(source.path):
            return read_manifest(checkpoint).fingerprint
    return None


def _write_checked(
    spec: ModelSpec, weights: Weights, model: Path, file_format: str, step: int | None, path: Path
) -> dict[str, Any]:
    check_finite(weights, model)
    images = probe_images(spec.image_size)
    embed = model_from_weights(spec, weights, model, device="cpu").embed
    expected = embed(images).astype(np.float64)
    check_finite({"the embedding": expected}, model)
    if np.linalg.norm(expected - expected[0]) <= _ROUNDING * np.linalg.norm(expected):
        raise UserError(
            f"{model} gives the same embedding for different images, so its export could not be "
            "checked. Use weights that are trained, and have not collapsed."
        )
    writers = _WRITERS | {"safetensors": partial(save_model, step=step)}
    counts = writers[file_format](path, spec, weights) or {}
    difference = check_difference(_reopen(path, file_format, spec), images, expected, model)
    sizes = {"image_size": spec.image_size, "embedding_size": spec.embedding_size}
    return {"network": spec.network, **sizes, "difference": difference, **counts}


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
