"""Writing checkpoints, in the background if a copy of the state fits somewhere.

Each rank packs its shard into files. A rank that reaches the run's output writes them, and any
other rank streams them to rank 0. The checkpoint counts only once rank 0 has written its manifest.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group, listed
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.interface import Engine
from oneflow_face.system import atomic
from oneflow_face.system.background import in_thread
from oneflow_face.system.bucket import Bucket, StoreError
from oneflow_face.system.checksum import Buffer
from oneflow_face.system.destination import create_folder
from oneflow_face.system.local_copy import copies_folder
from oneflow_face.system.resources import room_in
from oneflow_face.system.store import Store
from oneflow_face.training.bucket_run import WRITE_ERRORS
from oneflow_face.training.run_folder import PROBE, RunFolder
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import FileRecord, Manifest
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.run_files import best_checkpoints, checkpoint_name

log = logging.getLogger(__name__)

File = tuple[str, list[Buffer]]
"""A file's name, and its contents in pieces."""

# Each file costs a sync or a request, and a rank holds a few of them in memory.
SMALLEST_FILE = 32 << 20
_LARGEST_FILE = 512 << 20
_USUAL_FILES = 1000


def row_bytes(settings: Settings) -> int:
    """Return the bytes of one class's centres and their optimiser state."""
    centre = settings.embedding_size * (2 if settings.head_storage == "bf16" else 4)
    same = centre if settings.optimizer == "sgd" else 2 * centre + 4
    state = {"same": same, "rowwise": 4, "plain": 0}[settings.head_optimizer]
    return settings.sub_centres * (centre + state)


def file_bytes(settings: Settings, num_classes: int) -> int:
    """Return the most that one of the head's files holds. A large head has larger files."""
    return min(max(num_classes * row_bytes(settings) // _USUAL_FILES, SMALLEST_FILE), _LARGEST_FILE)


class Saver:
    """Writes a job's checkpoints. Each rank makes one, and all call its methods together.

    `store` is the run's output as this rank reaches it. Only rank 0 has `run`.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        context: RankContext,
        store: Store,
        run: RunFolder | None,
    ) -> None:
        self.settings, self.engine, self.context = settings, engine, context
        self.store, self.run = store, run
        self._writes_own, self._senders = _find_senders(store, context.group)
        best = best_checkpoints(run.path).get(settings.val_targets) if run else None
        self._best: float | None = context.group.broadcast_object(best and best[1])
        self._writing: Future[str | None] | None = None
        context.failure_hooks.append(lambda _cause: self.close())

    def is_best(self, score: float | None) -> bool:
        return score is not None and (self._best is None or score > self._best)

    def save(self, manifest: Manifest) -> None:
        self.wait()
        shard = shard_of(manifest.num_classes, self.context.rank, self.context.size)
        backbone = self._backbone_files(manifest) if self.context.rank == 0 else []
        size = len(shard) * row_bytes(self.settings) + sum(len(data) for _, (data,) in backbone)
        rows = max(file_bytes(self.settings, manifest.num_classes) // row_bytes(self.settings), 1)

        def files() -> Iterator[File]:
            yield from backbone
            for piece in shard.pieces(rows):
                arrays = self.engine.rows(piece.start, piece.stop)
                yield checkpoint.head_file(piece.start, piece.stop), checkpoint.pack_rows(arrays)

        copy: Iterable[File] | None = None
        if size <= self.settings.checkpoint_memory_mb * 2**20:
            copy = list(files())
        elif isinstance(self.store, Bucket):
            copy = _spooled(files(), size * self.context.local_size, self.context.beat)
        if copy is not None:
            self._writing = in_thread(self._write, manifest, copy)
        else:
            # Training pauses, so the rows can be read from the engine a few files at a time.
            failure = self._write(manifest, files())
            self._writing = Future()
            self._writing.set_result(failure)

    def record_score(self, step: int, score: float | None) -> None:
        """Add `score` to the checkpoint of `step`, if any, and broadcast whether that worked."""
        run, recorded = self.run, False
        self.wait()
        if run and score is not None and (folder := run.checkpoint(step)).is_dir():
            try:
                manifest = checkpoint.read_manifest(folder)
                settings = manifest.settings | {"val_targets": self.settings.val_targets}
                now = {"score": score, "settings": settings}
                if manifest.score is None:
                    checkpoint.write_manifest(folder, manifest.model_copy(update=now))
                run.publish()
                run.prune(self.settings.keep_checkpoints)
                recorded = True
            except WRITE_ERRORS as error:
                log.warning("The score could not be added to %s: %s", self._place(step), error)
        if self.context.group.broadcast_object(recorded) and self.is_best(score):
            self._best = score

    def wait(self) -> str | None:
        """Wait for the latest save, and return the reason if it failed."""
        return self._writing.result() if self._writing else None

    def close(self) -> None:
        """Wait for a save that has begun, without raising, so that a failing job keeps it."""
        wait([self._writing] if self._writing else [])

    def _place(self, step: int) -> str:
        return f"{self.store}/{checkpoint_name(step)}"

    def _backbone_files(self, manifest: Manifest) -> list[File]:
        model = model_bytes(manifest.model, self.engine.weights(), manifest.step)
        return [
            (checkpoint.BACKBONE, [model]),
            (checkpoint.OPTIMISER, [safetensors.numpy.save(self.engine.optimiser_state())]),
        ]

    def _write(self, manifest: Manifest, files: Iterable[File]) -> str | None:
        """Write one checkpoint, and return the reason if that failed.

        Rank 0 broadcasts the folder, and the ranks write or stream their files. Rank 0 gathers
        their checksums, writes the manifest and broadcasts the outcome. All of this uses the
        background group, so it can overlap with steps.
        """
        group, folder, error = self.context.background, "", ""
        try:
            folder = self.run.begin_checkpoint(manifest.step) if self.run else ""
        except OSError as failure:
            error = str(failure)
        folder, error = group.broadcast_object([folder, error])
        writer = _Writer(self.store, folder, error, self.context.beat)
        if self._writes_own:
            writer.add(files)
        else:
            for name, pieces in files:
                group.send(name.encode(), 0)
                group.send(b"".join(pieces), 0)
            group.send(b"", 0)
        for rank in self._senders:
            writer.add(_received(group, rank))
        return group.all_reduce_object(
            writer.report(), lambda reports: self._finish(manifest, reports)
        )

    def _finish(self, manifest: Manifest, reports: list[dict[str, Any]]) -> str | None:
        assert self.run
        files: dict[str, FileRecord] = {}
        try:
            for report in reports:
                if report["error"]:
                    raise OSError(report["error"])
                files |= {name: FileRecord(**fields) for name, fields in report["files"].items()}
            self.run.finish_checkpoint(manifest.model_copy(update={"files": files}))
        except WRITE_ERRORS as error:
            with suppress(*WRITE_ERRORS):  # The next job tries again.
                self.run.abandon_checkpoint(manifest.step)
            cause = str(error).rstrip(".")
            failure = f"{self._place(manifest.step)} could not be written: {cause}."
            log.warning("%s Earlier checkpoints are kept.", failure)
            return failure
        log.debug("Saved %s.", self._place(manifest.step))
        with suppress(*WRITE_ERRORS):  # The next save tries again.
            self.run.prune(self.settings.keep_checkpoints)
        return None


def _find_senders(store: Store, group: Group) -> tuple[bool, list[int]]:
    """Return whether this rank can write rank 0's output. Rank 0 also learns which ranks cannot.

    Rank 0 writes a probe file. A rank that sees it, and can write beside it, reaches the same run.
    """
    probe, reaches = PROBE + os.urandom(8).hex(), group.rank == 0
    if group.size == 1:
        return True, []
    try:
        if group.rank == 0:
            with atomic.writing_to(str(store)):
                store.write(probe, [])
        probe = group.broadcast_object(probe)
        with suppress(OSError, StoreError):
            if group.rank != 0 and store.is_readable(probe):
                store.write(f"{probe}-{group.rank}", [])
                store.remove(f"{probe}-{group.rank}")
                reaches = True
        senders = [rank for rank, each in enumerate(group.gather_object(reaches)) if not each]
    finally:
        if group.rank == 0:
            store.remove(probe)
    if senders and isinstance(store, Bucket):
        names = listed(group.names[rank] for rank in senders)
        log.warning("%s cannot write to %s, so rank 0 uploads for them, slowly.", names, store)
    return reaches, senders


def _spooled(files: Iterable[File], needed: int, beat: Callable[[], None]) -> Iterable[File] | None:
    """Copy files to the local disk, which is quicker than a store, or return None without room."""
    places = []
    try:
        create_folder(copies_folder())
        if room_in(copies_folder()) < 2 * needed:
            return None
        spool = tempfile.TemporaryFile(dir=copies_folder())  # noqa: SIM115 - `read_back` closes it.
        for name, pieces in files:
            places.append((name, sum(map(spool.write, pieces))))
            beat()
        spool.seek(0)
    except OSError:
        return None

    def read_back() -> Iterator[File]:
        with spool:
            for name, size in places:
                yield name, [spool.read(size)]

    return read_back()


def _received(group: Group, rank: int) -> Iterator[File]:
    while name := group.receive(rank).decode():
        yield Path(name).name, [group.receive(rank)]


class _Writer:
    """Writes one rank's files. After a failure it discards the rest, so that no sender waits."""

    def __init__(self, store: Store, folder: str, error: str, beat: Callable[[], None]) -> None:
        self._store, self._folder, self._error, self._beat = store, folder, error, beat
        self._files: dict[str, dict[str, object]] = {}

    def add(self, files: Iterable[File]) -> None:
        for _ in checkpoint.map_in_threads(self._add, files):
            self._beat()

    def _add(self, file: File) -> None:
        name, pieces = file
        if self._error:
            return
        try:
            self._files[name] = FileRecord.of(*pieces).model_dump()
            self._store.write(f"{self._folder}/{name}", pieces)
        except WRITE_ERRORS as error:
            self._error = str(error)

    def report(self) -> dict[str, Any]:
        return {"files": dict(sorted(self._files.items())), "error": self._error}
