"""Which checkpoint a job goes on from, whether it can, and loading it on any number of ranks."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.numpy

from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings, head_lr_problem
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Arrays, Engine
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.training.run_folder import PROBE, RunFolder
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.checkpoint import Buffer, DamagedCheckpointError, Manifest
from oneflow_face.weights.hub import is_hub_name
from oneflow_face.weights.run_files import CHECKPOINTS, MODEL, list_checkpoints, step_of

log = logging.getLogger(__name__)

ACCUMULATOR = "accumulator"
"""The state of `head_optimizer=rowwise`."""
_FEWEST_IMAGES_SEEN = 8

Candidates = list[tuple[Path, Manifest]]
"""The checkpoints to try, latest first. None at all means a fresh start."""


def find_checkpoints(settings: Settings, run: RunFolder | None, context: RankContext) -> Candidates:
    """Those that rank 0 finds, on every rank."""
    found = _with_manifests(_candidate_paths(settings, run)) if run else []
    told = context.group.broadcast_object(
        [(str(path), manifest.model_dump()) for path, manifest in found]
    )
    return [(Path(path), Manifest.model_validate(fields)) for path, fields in told]


def latest_checkpoint(settings: Settings, launch_id: str) -> tuple[Path, Manifest] | None:
    """The first that `find_checkpoints` will give, for rank 0 before it takes the run folder."""
    folder = Path(settings.output or ".").expanduser()
    if folder.exists():
        with closing(RunFolder(folder, launch_id, lock=settings.lock_output)) as run:
            paths = _candidate_paths(settings, run)
    else:
        paths = _named_checkpoints(settings, folder)
    return next(iter(_with_manifests(paths, logging.DEBUG)), None)


def _candidate_paths(settings: Settings, run: RunFolder) -> list[Path]:
    run.check_free()
    own, resume = list_checkpoints(run.path), settings.resume
    if own and (run.restarted or resume in (True, "auto")):
        return own
    if resume == "auto" and run.was_begun and not (run.path / MODEL).exists():
        return []
    if settings.model_load_dir and resume in (False, "auto"):
        run.check_source(settings.model_load_dir)
    found = _named_checkpoints(settings, run.path)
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


def _named_checkpoints(settings: Settings, output: Path) -> list[Path]:
    source = settings.model_load_dir if settings.resume is True else settings.resume
    if settings.resume is True and not source:
        raise UserError(
            f"{output} has no checkpoint to resume from. Check output, or use resume=auto to "
            "start afresh when there is none."
        )
    if not source or source == "auto":
        return []
    if is_hub_name(source):
        raise UserError(
            f"cannot resume from {source}: it is one file, and a checkpoint is a folder. To start "
            "from weights alone, give model_load_dir without resume."
        )
    return _checkpoints_at(run_files.expand(source))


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


def _with_manifests(paths: list[Path], level: int = logging.WARNING) -> Candidates:
    """Those of the checkpoints that have a sound manifest. Loading checks their other files."""
    found, problem = [], None
    for path in paths:
        try:
            found.append((path, checkpoint.read_manifest(path)))
        except DamagedCheckpointError as error:
            problem = error
            if not found:
                log.log(level, "Passing over %s: %s.", path.name, error)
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
    """All ranks call this together, and all raise if any file is damaged."""
    reader = CheckpointReader(folder, manifest, context)
    weights, optimiser = map(reader.broadcast, (checkpoint.BACKBONE, checkpoint.OPTIMISER))
    if weights and optimiser:
        engine.load_weights(safetensors.numpy.load(weights))
        engine.load_optimiser_state(safetensors.numpy.load(optimiser))
    held, saved = engine.rows(shard.start, shard.start + 1), set[str]()
    for first, rows in reader.rows(shard):
        saved |= rows.keys()
        # Fresh state is written too, as a damaged checkpoint may have left some of its own.
        engine.load_rows(first, with_state(rows, held, manifest))
    changes = {"dropped": saved - held.keys(), "started afresh": held.keys() - saved}
    if told := [f"{', '.join(sorted(names))} {what}" for what, names in changes.items() if names]:
        log.info("The head keeps its centres under another optimiser: %s.", "; ".join(told))


def with_state(rows: Arrays, like: Arrays, manifest: Manifest) -> Arrays:
    """Trained rows with just the arrays that `like` has. What they lack starts afresh.

    That is at zero, but for the accumulator, which counts images: at zero, a centre's first
    step would undo its training.
    """
    fills = {ACCUMULATOR: max(manifest.position / manifest.num_classes, _FEWEST_IMAGES_SEEN)}
    return {
        name: rows[name]
        if name in rows
        else np.full((len(rows["centres"]), *row.shape[1:]), fills.get(name, 0), row.dtype)
        for name, row in like.items()
    }


class CheckpointReader:
    """All ranks make one, and call its methods together.

    A rank that finds the same checkpoint at `folder` reads it. Rank 0 sends the others their files.
    """

    def __init__(self, folder: Path, manifest: Manifest, context: RankContext) -> None:
        self._folder, self._manifest, self._context = folder, manifest, context
        self._problems: list[str] = []

    def broadcast(self, name: str) -> bytes:
        """Empty if anything is damaged, which `rows` then raises."""
        group = self._context.group
        return group.broadcast(b"".join(self._read([name] if group.rank == 0 else [])))

    def rows(self, shard: Shard) -> Iterator[tuple[int, Arrays]]:
        """The shard's, by first class id. After the last, all ranks raise if any met damage."""
        group, files = self._context.group, self._manifest.head_files(shard.start, shard.stop)
        names = [name for _, _, name in files]
        sees = group.rank == 0 or self._sees(names)
        for rank, (sees_own, span) in enumerate(group.all_gather_object((sees, astuple(shard)))):
            if group.rank == 0 and not sees_own:
                for data in self._read([name for _, _, name in self._manifest.head_files(*span)]):
                    group.send(cast(bytes, data), rank)
        contents = self._read(names) if sees else (group.receive(0) for _ in names)
        for (first, _, _), data in zip(files, contents, strict=True):
            if data:
                yield checkpoint.cut_rows(data, first, shard.start, shard.stop)
        for theirs in group.all_gather_object(self._problems):
            if theirs:
                raise DamagedCheckpointError(theirs[0])

    def _sees(self, names: list[str]) -> bool:
        try:
            same = checkpoint.read_manifest(self._folder) == self._manifest
        except (UserError, OSError):
            return False
        return same and all(os.access(self._folder / name, os.R_OK) for name in names)

    def _read(self, names: list[str]) -> Iterator[Buffer]:
        """Empty ones once anything is damaged, so that the exchange still runs to its end."""
        contents = checkpoint.read_files(self._folder, self._manifest, names)
        for _ in names:
            self._context.beat()
            try:
                yield b"" if self._problems else next(contents)
            except (DamagedCheckpointError, OSError) as error:
                self._problems.append(str(error))
                yield b""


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
    rate, rule = before.get("head_lr"), before.get("head_optimizer", "same")
    problem = rate and head_lr_problem(rate, rule, asked["head_optimizer"])
    if problem and rate == asked["head_lr"]:
        raise UserError(f"the checkpoint's {problem}")


def _values_in_effect(manifest: Manifest) -> dict[str, Any]:
    """The settings, with what the network and the data made of those that were unset."""
    return manifest.settings | asdict(manifest.model) | {"num_classes": manifest.num_classes}


def log_changes(saved: Manifest, now: Manifest) -> None:
    before = {"head_optimizer": "same"} | saved.settings
    changes = [
        f"{key} {before[key]!r} -> {value!r}"
        for key, value in now.settings.items()
        if before.get(key, value) != value and key not in Settings.marked(Mark.ONE_START)
    ]
    if changes:
        log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
        log.info("The schedule is worked out from the new settings.")
    if saved.fingerprint != now.fingerprint:
        log.info("The dataset has changed since the checkpoint, and so has the epoch's order.")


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
