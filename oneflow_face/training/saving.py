"""Writing checkpoints, in the background if a copy of the state fits its memory budget.

Each rank packs its shard into files. A rank that sees the run folder writes them, and any other
rank streams them to rank 0. The folder gets its final name only once its manifest is written.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.interface import Engine
from oneflow_face.system import atomic
from oneflow_face.system.background import in_thread
from oneflow_face.training.run_folder import ranks_that_see
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import Buffer, FileRecord, Manifest
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.run_files import (
    best_checkpoints,
    checkpoint_folder,
    readable_manifests,
    remove_checkpoint,
)

log = logging.getLogger(__name__)

File = tuple[str, list[Buffer]]
"""A file's name, and its contents in pieces."""

FILE_BYTES = 32 << 20


def row_bytes(settings: Settings) -> int:
    """Return the bytes of one class's centres and their optimiser state."""
    centre = settings.embedding_size * (2 if settings.head_storage == "bf16" else 4)
    same = centre if settings.optimizer == "sgd" else 2 * centre + 4
    state = {"same": same, "rowwise": 4, "plain": 0}[settings.head_optimizer]
    return settings.sub_centres * (centre + state)


class Saver:
    """Writes a job's checkpoints. Each rank makes one, and all call its methods together."""

    def __init__(
        self, settings: Settings, engine: Engine, context: RankContext, folder: Path
    ) -> None:
        self.settings, self.engine, self.context, self.folder = settings, engine, context, folder
        self.sees_folder = ranks_that_see(folder, context)
        _, best = best_checkpoints(folder).get(settings.val_targets, (None, None))
        self._best: float | None = context.group.broadcast_object(best)
        self._writing: Future[str | None] | None = None
        context.failure_hooks.append(lambda _cause: self.close())

    def is_best(self, score: float | None) -> bool:
        return score is not None and (self._best is None or score > self._best)

    def save(self, manifest: Manifest) -> None:
        self.wait()
        shard = shard_of(manifest.num_classes, self.context.rank, self.context.size)
        backbone = self._backbone_files(manifest) if self.context.rank == 0 else []
        size = len(shard) * row_bytes(self.settings) + sum(len(data) for _, (data,) in backbone)

        def files() -> Iterator[File]:
            yield from backbone
            for piece in shard.pieces(max(FILE_BYTES // row_bytes(self.settings), 1)):
                rows = self.engine.rows(piece.start, piece.stop)
                yield checkpoint.head_file(piece.start, piece.stop), checkpoint.pack_rows(rows)

        if size <= self.settings.checkpoint_memory_mb * 2**20:
            self._writing = in_thread(self._write, manifest, list(files()))
        else:
            # Training pauses, so the rows can be read from the engine a few files at a time.
            failure = self._write(manifest, files())
            self._writing = Future()
            self._writing.set_result(failure)

    def record_score(self, step: int, score: float | None) -> None:
        """Add `score` to the checkpoint of `step`, if any, and broadcast whether that worked."""
        self.wait()
        folder, recorded = checkpoint_folder(self.folder, step), False
        if self.context.rank == 0 and score is not None and folder.is_dir():
            try:
                manifest = checkpoint.read_manifest(folder)
                settings = manifest.settings | {"val_targets": self.settings.val_targets}
                now = {"score": score, "settings": settings}
                if manifest.score is None:
                    checkpoint.write_manifest(folder, manifest.model_copy(update=now))
                _prune(self.folder, self.settings.keep_checkpoints)
                recorded = True
            except OSError as error:
                log.warning("The score could not be added to %s: %s.", folder, error)
        if self.context.group.broadcast_object(recorded) and self.is_best(score):
            self._best = score

    def wait(self) -> str | None:
        """Wait for the latest save, and return the reason if it failed."""
        return self._writing.result() if self._writing else None

    def close(self) -> None:
        """Wait for a save that has begun, without raising, so that a failing job keeps it."""
        wait([self._writing] if self._writing else [])

    def _backbone_files(self, manifest: Manifest) -> list[File]:
        model = model_bytes(manifest.model, self.engine.weights(), manifest.step)
        return [
            (checkpoint.BACKBONE, [model]),
            (checkpoint.OPTIMISER, [safetensors.numpy.save(self.engine.optimiser_state())]),
        ]

    def _write(self, manifest: Manifest, files: Iterable[File]) -> str | None:
        """Write one checkpoint, and return the reason if that failed.

        After a barrier the ranks write or stream their files. Rank 0 gathers their checksums,
        writes the manifest and broadcasts the outcome. All of this uses the background group, so it
        can overlap with steps.
        """
        group = self.context.background
        final = checkpoint_folder(self.folder, manifest.step)
        partial = _PartialFolder(final.with_name(f"{final.name}.partial"), self.context.beat)
        if group.rank == 0:
            partial.create()
        group.barrier()
        if self.sees_folder[group.rank]:
            partial.add(files)
        else:
            for name, pieces in files:
                group.send(name.encode(), 0)
                group.send(b"".join(pieces), 0)
            group.send(b"", 0)
        if group.rank == 0:
            for rank in (rank for rank, sees in enumerate(self.sees_folder) if not sees):
                partial.add(_received(group, rank))
        reports = group.gather(partial.report())
        failure = self._finish(manifest, partial.path, final, reports) if reports else None
        return group.broadcast_object(failure)

    def _finish(
        self, manifest: Manifest, partial: Path, final: Path, reports: list[bytes]
    ) -> str | None:
        files: dict[str, FileRecord] = {}
        try:
            for report in map(json.loads, reports):
                if report["error"]:
                    raise OSError(report["error"])
                files |= {name: FileRecord(**fields) for name, fields in report["files"].items()}
            checkpoint.write_manifest(partial, manifest.model_copy(update={"files": files}))
            partial.rename(final)
            atomic.sync(final.parent)
        except OSError as error:
            atomic.remove(partial)
            failure = f"{final} could not be written: {error}."
            log.warning("%s Earlier checkpoints are kept.", failure)
            return failure
        log.debug("Saved %s.", final)
        with suppress(OSError):  # The next save tries again.
            _prune(self.folder, self.settings.keep_checkpoints)
        return None


def _received(group: Group, rank: int) -> Iterator[File]:
    while name := group.receive(rank).decode():
        yield Path(name).name, [group.receive(rank)]


def _prune(run: Path, keep: int) -> None:
    """Keep the latest few checkpoints, and the best."""
    best = {path for path, _ in best_checkpoints(run).values()}
    for path in list(readable_manifests(run))[keep:]:
        if path not in best:
            # It is renamed first, so that an interrupted removal leaves nothing that looks whole.
            remove_checkpoint(path.rename(path.with_name(f"{path.name}.pruned")))


class _PartialFolder:
    """Writes one rank's files. After a failure it discards the rest, so that no sender waits."""

    def __init__(self, path: Path, beat: Callable[[], None]) -> None:
        self.path, self._beat = path, beat
        self._files: dict[str, dict[str, object]] = {}
        self._error = ""

    def create(self) -> None:
        atomic.remove(self.path)
        try:
            self.path.mkdir(parents=True)
        except OSError as error:
            self._error = str(error)

    def add(self, files: Iterable[File]) -> None:
        for _ in checkpoint.map_in_threads(self._add, files):
            self._beat()

    def _add(self, file: File) -> None:
        name, pieces = file
        if self._error:
            return
        try:
            with (self.path / name).open("wb") as opened:
                opened.writelines(pieces)
            atomic.sync(self.path / name)
            self._files[name] = FileRecord.of(*pieces).model_dump()
        except OSError as error:
            self._error = str(error)

    def report(self) -> bytes:
        return json.dumps(
            {"files": dict(sorted(self._files.items())), "error": self._error}
        ).encode()
