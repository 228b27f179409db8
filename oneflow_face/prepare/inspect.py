"""Describing whatever a path holds: a dataset, a pair set, a checkpoint, a run or a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.detect import open_source
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set
from oneflow_face.errors import UserError
from oneflow_face.prepare.describe import describe_dataset, describe_pairs
from oneflow_face.weights import checkpoint
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, PICKLE_FILE
from oneflow_face.weights.open import read_weights

_MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def inspect(
    path: Path,
    *,
    verify: bool = False,
    sheet: Path | None = None,
    overwrite: bool = False,
    prefix: str = "part-",
    root: Path | None = None,
) -> dict[str, Any]:
    """Facts that always include `kind`, `images` and `classes`, None where they do not apply."""
    if sheet and sheet.exists() and not overwrite:
        raise UserError(f"{sheet} exists. Choose another name, or add --overwrite.")
    if root and not _is_list(path):
        raise UserError(f"--root says where a list's paths start, but {path} is no list. Drop it.")
    if (path / checkpoint.MANIFEST).is_file() and (path / checkpoint.BACKBONE).is_file():
        describe = _describe_checkpoint
    elif (path / "checkpoints").is_dir() or (path / checkpoint.MODEL).is_file():
        describe = _describe_run
    elif _is_model(path):
        describe = _describe_model
    elif is_pair_set(path):
        return describe_pairs(path, read_pair_set(path), verify, sheet)
    else:
        return describe_dataset(open_source(path, prefix, root), verify, sheet)
    if sheet:
        raise UserError(f"{path} holds no images to draw. Drop --sheet, or give a dataset.")
    return describe(path, verify)


def _is_list(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in (".rec", ".bin", *_MODEL_SUFFIXES)


def _is_model(path: Path) -> bool:
    is_oneflow = any((path / mark).is_file() for mark in (DONE_FILE, PICKLE_FILE))
    return is_oneflow or (path.is_file() and path.suffix.lower() in _MODEL_SUFFIXES)


def _describe_model(path: Path, verify: bool) -> dict[str, Any]:
    spec, weights = read_weights(path)
    if verify:
        for name, array in weights.items():
            if not abs(array).max(initial=0) < float("inf"):
                raise UserError(f"{path}: {name} is not finite. Use an earlier checkpoint.")
    learned = (array.size for name, array in weights.items() if not name.endswith(_STATISTICS))
    facts = {"kind": "model", "images": None, "classes": None, "parameters": sum(learned)}
    return facts | asdict(spec) | {"verified": verify}


def _describe_checkpoint(path: Path, verify: bool) -> dict[str, Any]:
    manifest = checkpoint.read_manifest(path)
    for name in manifest.files if verify else ():
        checkpoint.read_file(path, manifest, name)
    return _describe_model(path / checkpoint.BACKBONE, verify) | {
        "kind": "checkpoint",
        "classes": manifest.num_classes,
        "step": manifest.step,
        "images_seen": manifest.position,
        "score": manifest.score,
        "bytes": sum(file.size for file in manifest.files.values()),
    }


def _describe_run(path: Path, verify: bool) -> dict[str, Any]:
    latest = checkpoint.latest_checkpoint(path)
    facts = _describe_checkpoint(latest, verify) if latest else _describe_model(path, verify)
    saved = checkpoint.list_checkpoints(path)
    return facts | {
        "kind": "run",
        "checkpoints": [step.name for step in saved if (step / checkpoint.MANIFEST).exists()],
        "has_model": (path / checkpoint.MODEL).is_file(),
    }
