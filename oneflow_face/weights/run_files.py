"""What a run folder holds, and which of its checkpoints is the latest or the best."""

import re
from contextlib import suppress
from pathlib import Path

from oneflow_face.config import json_file
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import MANIFEST, Manifest, read_manifest

CONFIG = json_file.FILE_NAME
LOG = "train.log"
METRICS = "metrics.jsonl"
REPORT = "report.html"
MODEL = "model.safetensors"
"""The backbone at the step where the last job ended."""
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
PROFILE = "profile"
LOCK = ".lock"

_STEP = re.compile(r"step-(\d+)")


def run_of(path: Path) -> Path:
    """The folder that is the run of `path`, if that is a run, a checkpoint or a file in either."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    return folder.parents[1] if folder.parent.name == CHECKPOINTS else folder


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Whole or not, latest first."""
    found = (path for path in run.glob(f"{CHECKPOINTS}/*") if _STEP.fullmatch(path.name))
    return sorted(found, key=step_of, reverse=True)


def finished_checkpoints(run: Path) -> list[Path]:
    """Those that have a manifest, latest first."""
    return [path for path in list_checkpoints(run) if (path / MANIFEST).exists()]


def readable_manifests(run: Path) -> dict[Path, Manifest]:
    """By checkpoint, latest first."""
    found = {}
    for path in list_checkpoints(run):
        with suppress(UserError, OSError):
            found[path] = read_manifest(path)
    return found


def best_checkpoints(run: Path) -> dict[tuple[str, ...], tuple[Path, float]]:
    """By the `val_targets` that scored them, as no others compare. Of equals, the earliest."""
    best: dict[tuple[str, ...], tuple[Path, float]] = {}
    for path, manifest in readable_manifests(run).items():
        targets, score = tuple(manifest.settings.get("val_targets", ())), manifest.score
        if score is not None and (targets not in best or score >= best[targets][1]):
            best[targets] = path, score
    return best
