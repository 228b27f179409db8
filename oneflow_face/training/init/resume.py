"""Finding the checkpoint that a job resumes from, checking it, and loading it on any rank count."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.numpy

from oneflow_face.config.section import Mark
from oneflow_face.config.settings import BATCH_KEYS, RunSettings, Settings, head_lr_problem
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Arrays, Engine
from oneflow_face.errors import UserError
from oneflow_face.system.checksum import Buffer
from oneflow_face.system.local_copy import origin_of
from oneflow_face.system.store import open_store
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import DamagedCheckpointError, Manifest
from oneflow_face.weights.hub import is_hub_name
from oneflow_face.weights.open import resolve_path
from oneflow_face.weights.run_files import MODEL, list_checkpoints

log = logging.getLogger(__name__)

ACCUMULATOR = "accumulator"
"""The name of the AdaGrad state that `head_optimizer=rowwise` keeps for each centre."""
_FEWEST_IMAGES_SEEN = 8

Candidates = list[tuple[Path, Manifest]]
"""The checkpoints to try, latest first. An empty list means a fresh start."""


def find_checkpoints(settings: Settings, run: RunFolder | None, context: RankContext) -> Candidates:
    """List the resumable checkpoints on rank 0, which alone has `run`, and broadcast them."""
    found = _with_manifests(_candidate_paths(settings, settings.model_load_dir, run)) if run else []
    listed = context.group.broadcast_object(
        [(origin_of(path), manifest.model_dump()) for path, manifest in found]
    )
    return found or [(Path(path), Manifest.model_validate(fields)) for path, fields in listed]


def latest_checkpoint(settings: Settings, run: RunFolder | None) -> tuple[Path, Manifest] | None:
    """Return the checkpoint that `find_checkpoints` will list first.

    Rank 0 calls this alone. `run` is None if the run folder does not exist yet.
    """
    if run:
        paths = _candidate_paths(settings, settings.model_load_dir, run)
    else:
        paths = _named_checkpoints(settings, settings.model_load_dir, resolve_path)
    return next(iter(_with_manifests(paths, logging.DEBUG)), None)


def _candidate_paths(
    settings: RunSettings, model_load_dir: str | None, run: RunFolder
) -> list[Path]:
    """Return the checkpoints to try, and refuse a start that would lose the folder's run."""
    run.check_free()
    own, resume = list_checkpoints(run.path), settings.resume
    if own and (run.restarted or resume in (True, "auto")):
        return own
    if resume == "auto" and run.was_begun and not (run.path / MODEL).exists():
        return []
    if model_load_dir and resume in (False, "auto"):
        run.check_source(model_load_dir)
    found = _named_checkpoints(settings, model_load_dir, run.locate)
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


def _named_checkpoints(
    settings: RunSettings, model_load_dir: str | None, locate: Callable[[str], Path]
) -> list[Path]:
    """Return the checkpoints that `resume=PATH` names, or `resume=True` with `model_load_dir`."""
    resume = settings.resume
    source = model_load_dir if resume is True else resume
    if resume is True and not source:
        raise UserError(
            f"{settings.output} has no checkpoint to resume from. Check output, or use "
            "resume=auto to start afresh when there is none."
        )
    if not source or source == "auto":
        return []
    if is_hub_name(source):
        raise UserError(
            f"cannot resume from {source}: it is one file, and a checkpoint is a folder. To start "
            "from weights alone, give model_load_dir without resume."
        )
    path = locate(source)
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
    """Keep the checkpoints whose manifest is sound. Their other files are checked on loading."""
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
    """Load a checkpoint on all ranks together. If any file is damaged, all ranks raise."""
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
    """Give a checkpoint's rows exactly the arrays that `like` has, filling in those they lack.

    Missing momentum starts at zero. A missing accumulator starts at the mean number of images that
    a class has seen, because at zero a centre's first step would undo its training.
    """
    fills = {ACCUMULATOR: max(manifest.position / manifest.num_classes, _FEWEST_IMAGES_SEEN)}
    return {
        name: rows[name]
        if name in rows
        else np.full((len(rows["centres"]), *row.shape[1:]), fills.get(name, 0), row.dtype)
        for name, row in like.items()
    }


class CheckpointReader:
    """Reads one checkpoint for all ranks. Each rank makes one, and all call it together.

    A rank that finds the same checkpoint at `folder` reads its own files. Rank 0 sends the other
    ranks theirs.
    """

    def __init__(self, folder: Path, manifest: Manifest, context: RankContext) -> None:
        self._folder, self._manifest, self._context = folder, manifest, context
        self._problems: list[str] = []

    def broadcast(self, name: str) -> bytes:
        """Broadcast a file from rank 0. After any damage it is empty, and `rows` will raise."""
        group = self._context.group
        return group.broadcast(b"".join(self._read([name] if group.rank == 0 else [])))

    def rows(self, shard: Shard) -> Iterator[tuple[int, Arrays]]:
        """Yield the shard's rows file by file, each with its first class id.

        At the end, all ranks raise if any rank has found a damaged file.
        """
        group, files = self._context.group, self._manifest.head_files(shard.start, shard.stop)
        names = [name for _, _, name in files]
        sees = group.rank == 0 or self._sees(names)
        requests = group.gather_object((sees, shard.start, shard.stop))
        for rank, (sees_own, start, stop) in enumerate(requests):
            if not sees_own:
                wanted = [name for _, _, name in self._manifest.head_files(start, stop)]
                for data in self._read(wanted):
                    group.send(cast(bytes, data), rank)
        contents = self._read(names) if sees else (group.receive(0) for _ in names)
        for (first, _, _), data in zip(files, contents, strict=True):
            if data:
                yield checkpoint.cut_rows(data, first, shard.start, shard.stop)
        if found := group.first_found(self._problems[:1]):
            _, (problem,) = found
            raise DamagedCheckpointError(problem)

    def _sees(self, names: list[str]) -> bool:
        try:
            same = checkpoint.read_manifest(self._folder) == self._manifest
            return same and all(map(open_store(self._folder).is_readable, names))
        except (UserError, OSError):
            return False

    def _read(self, names: list[str]) -> Iterator[Buffer]:
        """Yield the files' contents. After damage, yield empty ones, so that no rank waits."""
        contents = checkpoint.read_files(self._folder, self._manifest, names)
        for _ in names:
            self._context.beat()
            try:
                yield b"" if self._problems else next(contents)
            except (DamagedCheckpointError, OSError) as error:
                self._problems.append(str(error))
                yield b""


def keep_global_batch(settings: Settings, saved: Manifest | None, group: Group) -> Settings:
    """Give the job its checkpoint's global batch, unless the user has asked for another.

    All ranks call this together, and only rank 0 needs `saved`.
    """
    kept: int | None = settings.global_batch
    if saved:
        same = all(_saved_value(saved, key) == getattr(settings, key) for key in BATCH_KEYS)
        kept = _global_batch_of(saved) if same else None  # Changed keys are for the present ranks.
    return settings.keeping_batch(group.broadcast_object(kept))


def _global_batch_of(saved: Manifest) -> int:
    factors = ("batch_size", "gradient_acc", "num_nodes", "device_num_per_node")
    return saved.global_batch or math.prod(_saved_value(saved, key) for key in factors)


def _saved_value(saved: Manifest, key: str) -> Any:
    return saved.settings.get(key, Settings.model_fields[key].default)


def check_compatible(saved: Manifest, now: Manifest) -> None:
    """Refuse a setting that has changed since the checkpoint, and that cannot change."""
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
    """Return the settings, with unset ones replaced by the model's and the data's values."""
    return manifest.settings | asdict(manifest.model) | {"num_classes": manifest.num_classes}


def log_changes(saved: Manifest, now: Manifest) -> None:
    before = {"head_optimizer": "same"} | saved.settings
    unsaid = ("node_ips", *Settings.marked(Mark.ONE_START))
    changes = [
        f"{key} {before[key]!r} -> {value!r}"
        for key, value in now.settings.items()
        if before.get(key, value) != value and key not in unsaid
    ]
    if _global_batch_of(saved) != _global_batch_of(now):
        changes.append(f"the global batch {_global_batch_of(saved)} -> {_global_batch_of(now)}")
    if changes:
        log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
        log.info("The schedule is worked out from the new settings.")
    if saved.fingerprint != now.fingerprint:
        log.info("The dataset has changed since the checkpoint, and so has the epoch's order.")
