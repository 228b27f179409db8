"""Which checkpoint a job goes on from, whether it can, and loading it on any number of ranks."""

import logging
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import safetensors.numpy

from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.shard import Shard
from oneflow_face.engines.interface import Engine
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext
from oneflow_face.system import atomic
from oneflow_face.training.run_folder import PROBE, RunFolder
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.checkpoint import DamagedCheckpointError, Manifest
from oneflow_face.weights.run_files import CHECKPOINTS, MODEL, list_checkpoints, step_of

log = logging.getLogger(__name__)

Candidates = list[tuple[Path, Manifest]]
"""The checkpoints to try, latest first. None at all means a fresh start."""


def find_checkpoints(settings: Settings, run: RunFolder | None, context: RankContext) -> Candidates:
    """Those that rank 0 finds, on every rank."""
    found = _with_manifests(_candidate_paths(settings, run)) if run else []
    told = context.group.announce([(str(path), manifest.model_dump()) for path, manifest in found])
    return [(Path(path), Manifest.model_validate(fields)) for path, fields in told]


def _candidate_paths(settings: Settings, run: RunFolder) -> list[Path]:
    run.check_free()
    own, resume = list_checkpoints(run.path), settings.resume
    if own and (run.restarted or resume in (True, "auto")):
        return own
    if resume == "auto" and run.was_begun and not (run.path / MODEL).exists():
        return []
    if settings.model_load_dir and resume in (False, "auto"):
        run.check_source(settings.model_load_dir)
    source = settings.model_load_dir if resume is True else resume
    if resume is True and not source:
        raise UserError(
            f"{run.path} has no checkpoint to resume from. Check output, or use resume=auto to "
            "start afresh when there is none."
        )
    found = _checkpoints_at(run_files.expand(source)) if source and source != "auto" else []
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
    if found := list_checkpoints(path):
        return found
    problem = "is neither a checkpoint nor a run with one" if path.exists() else "does not exist"
    raise UserError(
        f"cannot resume from {path}: it {problem}. To start from weights alone, give "
        "model_load_dir without resume."
    )


def _with_manifests(paths: list[Path]) -> Candidates:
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
    found: Candidates, engine: Engine, shard: Shard, context: RankContext
) -> tuple[Path, Manifest]:
    """Load the first checkpoint that is whole."""
    for path, manifest in found:
        try:
            load(path, manifest, engine, shard, context)
        except DamagedCheckpointError as error:
            problem = error
            log.warning("Passing over %s: %s.", path.name, error)
        else:
            return path, manifest
    raise UserError(f"there is no whole checkpoint to resume from: {problem}.")


def load(
    folder: Path, manifest: Manifest, engine: Engine, shard: Shard, context: RankContext
) -> None:
    """All ranks call this together, and all raise if any file is damaged.

    A rank that finds the same checkpoint at `folder` reads it. Rank 0 sends the others their files.
    """
    group = context.group
    try:
        names = (name for _, _, name in manifest.head_files(shard.start, shard.stop))
        sees = checkpoint.read_manifest(folder) == manifest
        sees = sees and all(os.access(folder / name, os.R_OK) for name in names)
    except (UserError, OSError):
        sees = False
    places = group.share({"sees": sees, "shard": astuple(shard)})
    problems: list[str] = []

    def read(name: str) -> bytes:
        """Empty once anything is damaged, so that the exchange still runs to its end."""
        context.beat()
        try:
            return b"" if problems else checkpoint.read_file(folder, manifest, name)
        except (DamagedCheckpointError, OSError) as error:
            problems.append(str(error))
            return b""

    weights, optimiser = (
        group.broadcast(read(name) if group.rank == 0 else b"")
        for name in (checkpoint.BACKBONE, checkpoint.OPTIMISER)
    )
    if weights and optimiser:
        engine.load_weights(safetensors.numpy.load(weights))
        engine.load_optimiser_state(safetensors.numpy.load(optimiser))
    if group.rank == 0:
        for rank, place in enumerate(places):
            if rank and not place["sees"]:
                for _, _, name in manifest.head_files(*place["shard"]):
                    group.send(read(name), rank)
    for first, _, name in manifest.head_files(shard.start, shard.stop):
        if data := read(name) if sees or group.rank == 0 else group.receive(0):
            engine.load_rows(*checkpoint.cut_rows(data, first, shard.start, shard.stop))
    for theirs in group.share(problems):
        if theirs:
            raise DamagedCheckpointError(theirs[0])


def check_fit(saved: Manifest, now: Manifest) -> None:
    """Refuse a change that cannot work."""
    before, asked = _values_in_effect(saved), _values_in_effect(now)
    for key in Settings.marked(Mark.FIXED):
        if before.get(key, asked[key]) != asked[key]:
            raise UserError(
                f"the checkpoint has {key}={before[key]}, and this job has {asked[key]}. Resume "
                "with the run's config.json, or start a new run from its weights with "
                "model_load_dir."
            )


def _values_in_effect(manifest: Manifest) -> dict[str, Any]:
    """The settings, with what the network and the data made of those that were unset."""
    return manifest.settings | asdict(manifest.model) | {"num_classes": manifest.num_classes}


def log_changes(saved: Manifest, now: Manifest) -> None:
    changes = [
        f"{key} {saved.settings[key]!r} -> {value!r}"
        for key, value in now.settings.items()
        if saved.settings.get(key, value) != value and key not in Settings.marked(Mark.ONE_START)
    ]
    if changes:
        log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
        log.info("The schedule is worked out from the new settings.")
    if saved.fingerprint != now.fingerprint:
        log.warning("The dataset has changed since the checkpoint, and so has the epoch's order.")


def tidy(run_folder: Path, step: int) -> None:
    """Remove half-written checkpoints, and set aside the damaged ones past `step`."""
    for path in run_files.written_inside(run_folder, CHECKPOINTS):
        if path.suffix == ".partial":
            log.warning("Passing over %s, which is half-written, and removing it.", path.name)
        if path.suffix in (".partial", ".pruned"):
            run_files.remove_checkpoint(path)
    for path in run_folder.glob(PROBE + "[0-9a-f]" * 16):
        atomic.remove(path)
    for path in list_checkpoints(run_folder):
        if step_of(path) > step:
            aside = path.rename(path.with_name(f"{path.name}.damaged-{os.urandom(2).hex()}"))
            log.info("%s is kept as %s.", path.name, aside.name)
