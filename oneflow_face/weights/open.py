"""What model is at a path, whoever wrote it, and which weights of a run."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import OWN, network_named, same_layers
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.system.local_copy import origin_of
from oneflow_face.system.urls import as_url, is_url
from oneflow_face.weights.checkpoint import BACKBONE, MANIFEST, read_file, read_manifest
from oneflow_face.weights.fetch import fetch_model
from oneflow_face.weights.foreign.layouts import config_beside, read_layout
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, PICKLE_FILE, read_oneflow_folder
from oneflow_face.weights.foreign.oneflow_snapshot import is_snapshot, read_snapshot
from oneflow_face.weights.foreign.onnx_graph import Graph
from oneflow_face.weights.foreign.onnx_resnet import read_onnx_resnet
from oneflow_face.weights.foreign.state_dict import StateFile, flatten, identify
from oneflow_face.weights.foreign.torch_weights import read_torch_file
from oneflow_face.weights.hub import fetch, is_hub_name
from oneflow_face.weights.model_file import METADATA_KEY, parse_spec, read_safetensors, read_step
from oneflow_face.weights.run_files import (
    CHECKPOINTS,
    MODEL,
    expand,
    finished_checkpoints,
    readable_manifests,
    run_of,
    step_of,
)
from oneflow_face.weights.source import MODEL_SUFFIXES, WEIGHTS_IN_FOLDERS, ModelSource

log = logging.getLogger(__name__)

# How files start: safetensors, torch.save's archive, and its older pickle.
_SIGNATURES = re.compile(
    rb'.{4}\0{4}\{"|PK\x03\x04.*/data\.pkl|\x80.{1,10}\x8a\n\x6c\xfc\x9c\x46\xf9\x20', re.DOTALL
)
_KINDS = (
    "Give a run folder, a checkpoint, a .safetensors, .pt or .onnx file, hf://OWNER/REPO/FILE, "
    "or a folder that OneFlow saved."
)


@dataclass(frozen=True)
class Chosen:
    path: Path
    """A checkpoint, a file or a folder of weights. It is never a run folder."""
    step: int | None


def kind_of(path: Path) -> Literal["checkpoint", "run", "model"] | None:
    """Tell what kind of weights `path` looks like, or return None if it looks like none."""
    if (path / MANIFEST).is_file() and (path / BACKBONE).is_file():
        return "checkpoint"
    if (path / CHECKPOINTS).is_dir() or (path / MODEL).is_file():
        return "run"
    is_oneflow = (path / DONE_FILE).is_file() or (path / PICKLE_FILE).is_file()
    is_model_file = path.is_file() and (
        path.suffix.lower() in MODEL_SUFFIXES or _SIGNATURES.match(_first_bytes(path))
    )
    return "model" if is_oneflow or is_model_file else None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and path.is_file()


def resolve_path(name: str | Path) -> Path:
    """Resolve `~`, `RUN:best` and a URL in a model's name. A local result need not exist."""
    if is_hub_name(name):
        return fetch(name)
    return fetch_model(as_url(name)) if is_url(name) else expand(name)


def require_model(path: str | Path) -> Path:
    path = resolve_path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. {_KINDS}")
    if path.is_file():
        _refuse_placeholder(path)
    return path


def choose_model(path: str | Path) -> Chosen:
    """Find the weights that `path` stands for, and log their step."""
    chosen = find_model(path)
    if chosen.step is not None:
        log.info("Using the weights of step %d, from %s.", chosen.step, origin_of(chosen.path))
    return chosen


def find_model(path: str | Path) -> Chosen:
    """Find the weights that `path` stands for. A run stands for its latest."""
    path = require_model(path)
    if path.is_file():
        return Chosen(path, _step_of_file(path) if _is_safetensors(path) else None)
    model, checkpoint = path / MODEL, _checkpoint_in(path)
    if model.is_file() and checkpoint != path:
        step = _step_of_file(model)
        # A job that is killed leaves the model of the job before it.
        if checkpoint is None or (step is not None and step >= step_of(checkpoint)):
            return Chosen(model, step)
        if step is None:
            raise UserError(
                f"{model} records no step and matches no checkpoint, so it may be older or newer "
                f"than {checkpoint}. Name the one that you mean."
            )
    return Chosen(checkpoint, read_manifest(checkpoint).step) if checkpoint else Chosen(path, None)


def _step_of_file(path: Path) -> int | None:
    """Read a model file's step, or else take that of the run's checkpoint that it equals."""
    step = read_step(path)
    if step is None and (manifests := readable_manifests(run_of(path)).values()):
        data = path.read_bytes()
        return next((each.step for each in manifests if each.files[BACKBONE].matches(data)), None)
    return step


def open_weights(
    source: ModelSource, *, to_build: bool = True, like: ModelSpec | None = None
) -> tuple[ModelSpec, Weights]:
    """Return a backbone's spec and its state dict, with our keys and for RGB images.

    The network is recognised from the weights. A file never chooses the code that builds it, so
    if the caller is going `to_build` a user's function, `source` must name that function. `like`
    has the sizes to call the function with, for files that do not record them.
    """
    network = source.network
    if network is not None:
        network_named(network)
    located = source.at(_locate(find_model(source.path).path))
    if is_onnx(located.path):
        spec, weights = read_onnx_resnet(located)
    elif located.path.is_dir():
        _refuse_bgr(located)
        if not is_snapshot(located.path):
            spec, weights = identify(read_oneflow_folder(located), located)
        else:
            spec, weights = read_snapshot(located)
            if (network, spec.network) == ("mbf", "y1"):
                return spec, weights  # The old train.py's name for y1.
    else:
        spec, weights = _read_file(located, like)
    if network and network != spec.network:
        if same_layers(network, spec.network):
            return replace(spec, network=network), weights
        raise UserError(
            f"{located.path} holds {spec.network}, but the network is given as {network}. "
            f"Use {spec.network}, or other weights."
        )
    if to_build and network is None and network_named(spec.network).family == OWN:
        raise UserError(
            f"{source.path} is built by the Python function {spec.network}, which is not run "
            f"unasked. If you trust that code, add {source.network_option(spec.network)}."
        )
    return spec, weights


def model_files(model: Path) -> list[Path]:
    """List the files that opening a `Chosen` path reads, which no output may replace."""
    if model.is_dir():
        return [model, *model.rglob("*")]
    if is_onnx(model):
        return [model, *Graph(model).external_files()]
    return [model, *filter(None, [config_beside(model)])]


def records_colours(model: Path) -> bool:
    """Tell whether the weights at a `Chosen` path state their own colour order."""
    if is_onnx(model):
        return "colour_order" in Graph(model).metadata
    return model.is_dir() or (_is_safetensors(model) and METADATA_KEY in read_safetensors(model)[0])


def checkpoint_of(model: Path) -> Path | None:
    """Find the checkpoint whose head was saved with the backbone that `model` stands for."""
    model = find_model(model).path
    folder = model.parent if model.name in (MODEL, BACKBONE) else model
    checkpoint = _checkpoint_in(folder)
    if checkpoint and model.name == MODEL:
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
    """Return the folder if it is a checkpoint, or else its latest checkpoint."""
    if (folder / BACKBONE).is_file():
        return folder
    return next(iter(finished_checkpoints(folder)), None)


def _locate(path: Path) -> Path:
    """Return the file, or OneFlow's folder, that holds the weights of `path`."""
    if path.is_file():
        return path
    if checkpoint := _checkpoint_in(path):
        read_file(checkpoint, read_manifest(checkpoint), BACKBONE)  # For its checksum.
        return checkpoint / BACKBONE
    for name in WEIGHTS_IN_FOLDERS:
        if (path / name).is_file():
            return path / name
    if (path / PICKLE_FILE).is_file() or any(path.glob("*/out")):
        return path
    inside = sorted(found.name for found in path.iterdir() if not found.name.startswith("."))
    contents = ", ".join(inside[:5]) + (", ..." if len(inside) > 5 else "") or "nothing"
    raise UserError(f"{path} holds no model and no finished checkpoint ({contents}). {_KINDS}")


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors" or _first_bytes(path)[8:10] == b'{"'


def _read_file(source: ModelSource, like: ModelSpec | None) -> tuple[ModelSpec, Weights]:
    path, network = source.path, source.network
    if _is_safetensors(path):
        metadata, weights = read_safetensors(path)
        if METADATA_KEY in metadata:
            _refuse_bgr(source)
            return parse_spec(metadata[METADATA_KEY], path), weights
        file = StateFile(path, dict(flatten(weights, np.ndarray)))
    else:
        file = read_torch_file(path)
    if network and network_named(network).family == OWN:
        from oneflow_face.weights.foreign.own_weights import fit_own

        if source.bgr:
            raise UserError(
                f"{network} always gets RGB. Leave out {source.options.bgr}, and reverse the "
                "colours in it."
            )
        return fit_own(file, network, like)
    return read_layout(file, source)


def _refuse_bgr(source: ModelSource) -> None:
    if source.bgr:
        raise UserError(
            f"{source.path} takes RGB. Leave out {source.options.bgr}, which is for others' files."
        )


def _refuse_placeholder(path: Path) -> None:
    """Refuse a Git LFS pointer or a web page, which a failed download leaves in a model's place."""
    start = _first_bytes(path).lstrip().lower()
    if start.startswith(b"version https://git-lfs.github.com"):
        raise UserError(f"{path} is only a Git LFS pointer to the model. Run: git lfs pull")
    if start.startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{path} is a web page. Download the file that the page offers.")
