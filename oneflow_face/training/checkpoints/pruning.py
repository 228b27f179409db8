"""Which checkpoints are kept: the latest few, and the best."""

from contextlib import suppress
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import Manifest

Targets = tuple[str, ...]


def best_checkpoints(run_folder: Path) -> dict[Targets, tuple[Path, float]]:
    """By the `val_targets` that scored them, as no others compare. Of equals, the earliest."""
    best: dict[Targets, tuple[Path, float]] = {}
    for path, manifest in _manifests(run_folder).items():
        targets, score = tuple(manifest.settings.get("val_targets", ())), manifest.score
        if score is not None and (targets not in best or score >= best[targets][1]):
            best[targets] = path, score
    return best


def prune(run_folder: Path, keep: int) -> None:
    best = {path for path, _ in best_checkpoints(run_folder).values()}
    for path in list(_manifests(run_folder))[keep:]:
        if path not in best:
            # Renamed first, so that an interrupted removal leaves nothing that looks whole.
            atomic.remove(path.rename(path.with_name(f"{path.name}.pruned")))


def _manifests(run_folder: Path) -> dict[Path, Manifest]:
    """Those that can be read, latest first."""
    found = {}
    for path in checkpoint.list_checkpoints(run_folder):
        with suppress(UserError, OSError):
            found[path] = checkpoint.read_manifest(path)
    return found
