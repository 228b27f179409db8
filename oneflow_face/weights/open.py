"""What model is at a path, whoever wrote it, and which weights of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import OWN, network_named, same_layers
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.weights.checkpoint import BACKBONE, MANIFEST, read_file, read_manifest
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, PICKLE_FILE, read_oneflow_folder
from oneflow_face.weights.foreign.oneflow_snapshot import is_snapshot, read_snapshot
from oneflow_face.weights.foreign.state_dict import find_backbone, identify
from oneflow_face.weights.foreign.torch_weights import read_torch_weights
from oneflow_face.weights.model_file import METADATA_KEY, parse_spec, read_safetensors
from oneflow_face.weights.run_files import CHECKPOINTS, MODEL, finished_checkpoints

MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")
_KINDS = (
    "Give a run folder, a checkpoint, a model.safetensors, arcface_torch's model.pt, "
    "or a folder that OneFlow saved."
)


def kind_of(path: Path) -> Literal["checkpoint", "run", "model"] | None:
    """By names alone. None means that `path` does not look like weights."""
    if (path / MANIFEST).is_file() and (path / BACKBONE).is_file():
        return "checkpoint"
    if (path / CHECKPOINTS).is_dir() or (path / MODEL).is_file():
        return "run"
    is_oneflow = (path / DONE_FILE).is_file() or (path / PICKLE_FILE).is_file()
    is_model_file = path.is_file() and path.suffix.lower() in MODEL_SUFFIXES
    return "model" if is_oneflow or is_model_file else None


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and path.is_file()


def require_model(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. {_KINDS}")
    return path


def open_weights(
    path: str | Path, network: str | None = None, *, to_build: bool = True
) -> tuple[ModelSpec, Weights]:
    """A backbone's spec, and its state dict with our keys.

    The network is told from the weights. If `network` is given, they must agree with it. A file
    never chooses the code that builds it, so a user's function must be named, if `to_build`.
    """
    if network is not None:
        network_named(network)
    source = _locate(require_model(path))
    if source.is_dir() and is_snapshot(source):
        spec, weights = read_snapshot(source, network)
        if (network, spec.network) == ("mbf", "y1"):
            return spec, weights  # The old train.py's name for y1.
    elif source.is_dir():
        spec, weights = identify(read_oneflow_folder(source), network, source)
    elif _is_safetensors(source):
        spec, weights = _read_safetensors(source, network)
    else:
        spec, weights = identify(read_torch_weights(source), network, source)
    if network and network != spec.network:
        if same_layers(network, spec.network):
            return replace(spec, network=network), weights
        raise UserError(
            f"{source} holds {spec.network}, but the network is given as {network}. "
            f"Use {spec.network}, or other weights."
        )
    if to_build and network is None and network_named(spec.network).family == OWN:
        raise UserError(
            f"{path} is built by the Python function {spec.network}, which is not run unasked. "
            f"If you trust that code, add --network {spec.network}."
        )
    return spec, weights


def checkpoint_of(model: Path) -> Path | None:
    """The checkpoint whose head was saved together with the backbone that `model` stands for."""
    folder = model.parent if model.name in (MODEL, BACKBONE) else model
    checkpoint = _checkpoint_in(folder)
    if checkpoint and (folder / MODEL).is_file():
        final, saved = (
            {key: array.tobytes() for key, array in read_safetensors(path)[1].items()}
            for path in (folder / MODEL, checkpoint / BACKBONE)
        )
        if final != saved:
            raise UserError(
                f"{folder / MODEL} is from another step than the head in {checkpoint}. To use "
                "that head, give the checkpoint as the model."
            )
    return checkpoint


def _checkpoint_in(folder: Path) -> Path | None:
    """The folder itself if it is a checkpoint, or else its latest."""
    if (folder / BACKBONE).is_file():
        return folder
    return next(iter(finished_checkpoints(folder)), None)


def _locate(path: Path) -> Path:
    """The file, or OneFlow's folder, that `path` stands for."""
    if is_onnx(path):
        raise UserError(f"{path} is an ONNX file, which can only be run. {_KINDS}")
    if path.is_file():
        return path
    if (path / MODEL).is_file():
        return path / MODEL
    if checkpoint := _checkpoint_in(path):
        read_file(checkpoint, read_manifest(checkpoint), BACKBONE)  # For its checksum.
        return checkpoint / BACKBONE
    for name in ("model.pt", "backbone.pth", "checkpoint_gpu_0.pt"):
        if (path / name).is_file():
            return path / name
    if (path / PICKLE_FILE).is_file() or any(path.glob("*/out")):
        return path
    inside = sorted(found.name for found in path.iterdir() if not found.name.startswith("."))
    contents = ", ".join(inside[:5]) + (", ..." if len(inside) > 5 else "") or "nothing"
    raise UserError(f"{path} holds no model and no finished checkpoint ({contents}). {_KINDS}")


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(10)[8:] == b'{"'


def _read_safetensors(path: Path, network: str | None) -> tuple[ModelSpec, Weights]:
    metadata, weights = read_safetensors(path)
    if METADATA_KEY in metadata:
        return parse_spec(metadata[METADATA_KEY], path), weights
    return identify(find_backbone(weights, np.ndarray, path), network, path)
