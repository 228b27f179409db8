"""Which checkpoint a job goes on from, and whether it can."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.system import atomic
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import MODEL, DamagedCheckpointError, Manifest

log = logging.getLogger(__name__)

_ARCHITECTURE = ("network", "embedding_size", "fc_type", "net_blocks", "image_size")
_NOT_WORTH_LISTING = {"resume", "overwrite", "max_steps"}


def candidates(settings: Settings, run: RunFolder) -> list[Path]:
    """The checkpoints to try, latest first. None at all means a fresh start."""
    own, resume = checkpoint.list_checkpoints(run.path), settings.resume
    if own and (run.restarted or resume in (True, "auto")):
        return own
    if resume == "auto" and run.was_begun and not (run.path / MODEL).exists():
        return []
    source = settings.model_load_dir if resume is True else resume
    if resume is True and not source:
        raise UserError(
            f"{run.path} has no checkpoint to resume from. Check output, or use resume=auto to "
            "start afresh when there is none."
        )
    found = _checkpoints_at(Path(source).expanduser()) if source and source != "auto" else []
    if found and own and found[0].samefile(own[0]):
        return found
    if found and found[0].resolve().is_relative_to(run.path.resolve()):
        raise UserError(
            f"{run.path} has checkpoints later than {found[0].name}. To go on from that one, "
            "choose another output."
        )
    if run.holds_run() and not (settings.overwrite or run.restarted):
        go_on = "resume=True to go on with it, " if own else ""
        raise UserError(
            f"{run.path} already holds a run. Add {go_on}overwrite=True to replace it, or choose "
            "another output."
        )
    return found


def _checkpoints_at(path: Path) -> list[Path]:
    if (path / checkpoint.MANIFEST).exists():
        return [path]
    if found := checkpoint.list_checkpoints(path):
        return found
    problem = "is neither a checkpoint nor a run with one" if path.exists() else "does not exist"
    raise UserError(
        f"cannot resume from {path}: it {problem}. To start from weights alone, give "
        "model_load_dir without resume."
    )


def whole_manifests(paths: list[Path]) -> list[tuple[Path, Manifest]]:
    """Those of the checkpoints that have a sound manifest. Loading checks their other files."""
    found, problem = [], None
    for path in paths:
        try:
            found.append((path, checkpoint.read_manifest(path)))
        except DamagedCheckpointError as error:
            problem = error
            if not found:
                log.warning("Passing over %s: %s.", path.name, error)
    if problem and not found:
        raise UserError(f"there is no whole checkpoint to resume from: {problem}.")
    return found


def load_latest(
    found: list[tuple[Path, Manifest]], load: Callable[[Path, Manifest], None]
) -> tuple[Path, Manifest]:
    """Load the first checkpoint that is whole."""
    for path, manifest in found:
        try:
            load(path, manifest)
        except DamagedCheckpointError as error:
            problem = error
            log.warning("Passing over %s: %s.", path.name, error)
        else:
            return path, manifest
    raise UserError(f"there is no whole checkpoint to resume from: {problem}.")


def check_fit(
    settings: Settings, spec: ModelSpec, training_data: TrainingData, manifest: Manifest
) -> None:
    """Refuse what cannot work."""
    pairs = {key: (getattr(manifest.model, key), getattr(spec, key)) for key in _ARCHITECTURE}
    for key in ("optimizer", "sub_centres"):
        pairs[key] = manifest.settings.get(key, getattr(settings, key)), getattr(settings, key)
    pairs["num_classes"] = manifest.num_classes, training_data.num_classes
    for key, (saved, asked) in pairs.items():
        if saved != asked:
            raise UserError(
                f"the checkpoint has {key}={saved}, and this job has {asked}. Resume with the "
                "run's config.json, or start a new run from its weights with model_load_dir."
            )


def list_changes(settings: Settings, training_data: TrainingData, manifest: Manifest) -> None:
    now = settings.model_dump(mode="json", exclude=_NOT_WORTH_LISTING)
    changes = [
        f"{key} {manifest.settings[key]!r} -> {value!r}"
        for key, value in now.items()
        if manifest.settings.get(key, value) != value
    ]
    if changes:
        log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
        log.info("The schedule is worked out from the new settings.")
    if manifest.fingerprint != training_data.fingerprint:
        log.warning("The dataset has changed since the checkpoint, and so has the epoch's order.")


def tidy(run_folder: Path, step: int) -> None:
    """Remove half-written checkpoints, and set aside the damaged ones past `step`."""
    for path in run_folder.glob("checkpoints/step-*.partial"):
        log.warning("Passing over %s, which is half-written, and removing it.", path.name)
        atomic.remove(path)
    for pattern in ("checkpoints/step-*.pruned", f".{MODEL}.*.partial", ".probe-*"):
        for path in run_folder.glob(pattern):
            atomic.remove(path)
    for path in checkpoint.list_checkpoints(run_folder):
        if int(path.name.removeprefix("step-")) > step:
            aside = path.rename(path.with_name(f"{path.name}.damaged-{os.urandom(2).hex()}"))
            log.info("%s is kept as %s.", path.name, aside.name)
