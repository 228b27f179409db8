"""What a run folder holds, and which of its checkpoints is the latest or the best."""

import os
import re
from contextlib import suppress
from pathlib import Path

from oneflow_face.config import json_file
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import MANIFEST, Manifest, is_own_file, read_manifest

CONFIG = json_file.FILE_NAME
LOG = "train.log"
METRICS = "metrics.jsonl"
REPORT = "report.html"
MODEL = "model.safetensors"
"""The backbone at the step where the last job ended."""
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
PROFILE = "profile"
TRACKERS = "trackers.json"
LOCK = ".lock"
BEST = ":best"
"""This suffix to a run's path names its checkpoint with the best validation score."""

_STEP = re.compile(r"step-(\d+)")
_WRITTEN_INSIDE = {
    CHECKPOINTS: r"step-\d+(\.partial|\.pruned|\.damaged-[0-9a-f]{4})?",
    TENSORBOARD: r"events\.out\.tfevents\.\d+\.\d{6}",
    PROFILE: r"steps-\d+-\d+-rank-\d+\.json",
}


def written_inside(run: Path, folder: str) -> list[Path]:
    """List what a job wrote in one of the run's folders, where users may keep other files too."""
    pattern = _WRITTEN_INSIDE[folder]
    return sorted(path for path in run.glob(f"{folder}/*") if re.fullmatch(pattern, path.name))


def run_of(path: Path) -> Path:
    """Return the run folder of a run, of a checkpoint, or of a file in either."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    return folder.parents[1] if folder.parent.name == CHECKPOINTS else folder


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / checkpoint_name(step)


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """List the run's checkpoints, finished or not, latest first."""
    found = (path for path in run.glob(f"{CHECKPOINTS}/*") if _STEP.fullmatch(path.name))
    return sorted(found, key=step_of, reverse=True)


def finished_checkpoints(run: Path) -> list[Path]:
    """List the checkpoints that have a manifest, latest first."""
    return [path for path in list_checkpoints(run) if (path / MANIFEST).exists()]


def readable_manifests(run: Path) -> dict[Path, Manifest]:
    """Read each checkpoint's manifest, latest first, and skip any that is damaged."""
    found = {}
    for path in list_checkpoints(run):
        with suppress(UserError, OSError):
            found[path] = read_manifest(path)
    return found


def remove_checkpoint(folder: Path) -> None:
    """Remove what a save wrote. Whatever else was put there stays, as `step-N.kept-…`."""
    if folder.is_dir() and not folder.is_symlink():
        for path in folder.iterdir():
            if is_own_file(path.name):
                path.unlink()
    try:
        folder.rmdir()
    except OSError:
        folder.rename(folder.with_suffix(f".kept-{os.urandom(4).hex()}"))


def best_checkpoint(run: Path) -> Path | None:
    """Find the checkpoint that scores best on the sets that the run was last validated on."""
    for manifest in readable_manifests(run).values():
        if manifest.score is not None:
            return best_checkpoints(run)[tuple(manifest.settings.get("val_targets", ()))][0]
    return None


def expand(path: str | Path) -> Path:
    """Expand `~` and `RUN:best` in a path."""
    path = Path(path).expanduser()
    if not path.name.endswith(BEST) or path.exists():
        return path
    run = Path(str(path).removesuffix(BEST)).expanduser()
    if best := best_checkpoint(run):
        return best
    if not finished_checkpoints(run):
        raise UserError(f"{run} is not a run folder with checkpoints, as {BEST} needs. Check it.")
    raise UserError(
        f"no checkpoint of {run} has a validation score, so none is the best. Leave out {BEST} "
        "for the latest, or train with val_targets."
    )


def best_checkpoints(run: Path) -> dict[tuple[str, ...], tuple[Path, float]]:
    """Find the best checkpoint and its score for each `val_targets`. The earliest wins a tie."""
    best: dict[tuple[str, ...], tuple[Path, float]] = {}
    for path, manifest in readable_manifests(run).items():
        targets, score = tuple(manifest.settings.get("val_targets", ())), manifest.score
        if score is not None and (targets not in best or score >= best[targets][1]):
            best[targets] = path, score
    return best
