"""Describe and verify a model file, a checkpoint or a run."""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.foreign.onnx_graph import Graph
from oneflow_face.weights.model_file import has_checksum, read_step
from oneflow_face.weights.onnx_metadata import (
    CHECKSUM_KEY,
    THRESHOLDS_KEY,
    threshold_fields,
    weights_checksum,
)
from oneflow_face.weights.open import find_model, open_weights
from oneflow_face.weights.source import NO_OPTIONS, ModelSource

log = logging.getLogger(__name__)

_NO_CHECKSUM = "No checksum covers %s, so it is only known to be finite."
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def describe_model(path: Path, verify: bool) -> dict[str, Any]:
    chosen = find_model(path)
    spec, weights = open_weights(ModelSource(chosen.path, options=NO_OPTIONS), to_build=False)
    if verify:
        for name, array in weights.items():
            if not abs(array).max(initial=0) < float("inf"):
                raise UserError(f"{path}: {name} is not finite. Use an earlier checkpoint.")
        # A step is known only from a checksum: the file's own, or its checkpoint's.
        if chosen.step is None and not (
            chosen.path.suffix == ".safetensors" and has_checksum(chosen.path)
        ):
            log.warning(_NO_CHECKSUM, chosen.path)
    learned = (array.size for name, array in weights.items() if not name.endswith(_STATISTICS))
    facts = {"kind": "model", "images": None, "classes": None, "parameters": sum(learned)}
    return facts | asdict(spec) | {"step": chosen.step, "verified": verify}


def describe_onnx(path: Path, verify: bool) -> dict[str, Any]:
    embed = OnnxEmbedder(ModelSource(path), "cpu")
    if verify:
        grey = np.full((1, embed.image_size, embed.image_size, 3), 128, np.uint8)
        if not np.isfinite(embed(grey)).all():
            raise UserError(f"{path} gives embeddings that are not finite. Export it again.")
    graph = Graph(path)
    model, metadata, own = graph.model, dict(graph.metadata), graph.own_metadata
    checksum = metadata.pop(CHECKSUM_KEY, None)
    if verify and checksum is None:
        log.warning(_NO_CHECKSUM, path)
    elif verify and checksum != weights_checksum(model, path.parent):
        raise UserError(f"the weights in {path} have changed since its export. Export it again.")
    if verify and THRESHOLDS_KEY in own and not embed.thresholds:
        raise UserError(f"{path} has changed since its thresholds were measured. Export it again.")
    for key in own.keys() & {"step", "dataset_fingerprint", "version", THRESHOLDS_KEY}:
        del metadata[key]
    return {
        "kind": "model",
        "images": None,
        "classes": None,
        "format": "onnx",
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "parameters": sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        "network": metadata.pop("network", None),
        "embedding_size": embed.embedding_size,
        "image_size": embed.image_size,
        "step": embed.step,
        "dataset_fingerprint": own.get("dataset_fingerprint"),
        "version": own.get("version"),
        **threshold_fields(embed.thresholds),
        "metadata": {key: text for key, text in metadata.items() if not key.endswith("_size")},
        "verified": verify,
    }


def describe_checkpoint(path: Path, verify: bool) -> dict[str, Any]:
    manifest = checkpoint.read_manifest(path)
    for name in manifest.files if verify else ():
        checkpoint.read_file(path, manifest, name)
    return describe_model(path, verify) | {
        "kind": "checkpoint",
        "classes": manifest.num_classes,
        "step": manifest.step,
        "images_seen": manifest.position,
        "score": manifest.score,
        "val_targets": manifest.settings.get("val_targets", []),
        "bytes": sum(file.size for file in manifest.files.values()),
    }


def describe_run(path: Path, verify: bool) -> dict[str, Any]:
    saved = run_files.finished_checkpoints(path)
    facts = describe_checkpoint(saved[0], verify) if saved else describe_model(path, verify)
    model, best = path / run_files.MODEL, run_files.best_checkpoint(path)
    if saved and model.is_file() and (verify or (read_step(model) or 0) > facts["step"]):
        final = describe_model(model, verify)
        if (final["step"] or 0) > facts["step"]:  # The last save failed.
            facts = final
    manifests = run_files.readable_manifests(path).items()
    return facts | {
        "kind": "run",
        "checkpoints": [folder.name for folder in saved],
        "scores": {folder.name: each.score for folder, each in manifests if each.score is not None},
        "best": best and best.name,
        "has_model": model.is_file(),
    }
