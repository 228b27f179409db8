"""The members of a source's containers, from one pass over each, and their images by row.

Images in a zip or a plain tar can be read in place. The others are copied into one scratch file.
A conversion keeps that file with a journal, which has a line of JSON for each batch of members and
lets an interrupted pass go on. Its first line says what was read, and how.
"""

import json
import logging
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import lru_cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from oneflow_face.data.datasets.index import part_stamps
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.spans import OpenFile, most_open_files
from oneflow_face.data.formats.containers.members import NO_PLACE, Member
from oneflow_face.data.formats.containers.zip import OpenZip
from oneflow_face.data.formats.image_folder import PathList
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.console import progress
from oneflow_face.system.destination import create_folder
from oneflow_face.system.resources import rank_cpus, size_text
from oneflow_face.system.workers import side_by_side

log = logging.getLogger(__name__)

_VERSION = 1
_BATCH_BYTES = 4 << 20
_BATCH_MEMBERS = 4096
_BUFFER_BYTES = 1 << 16
_MOST_WORKERS = 16
_BYTES_PER_WORKER = 16 << 20
"""Less than this is read sooner than a process starts."""

Pass = partial[Iterator[Member]]
"""Yields the members of an open file. Its keywords say how."""


class _Batch(NamedTuple):
    """Some consecutive members of one file, by column. A file's last batch is empty."""

    names: list[str]
    sizes: list[int]
    places: list[int]
    problems: list[str]
    labels: list[str]
    checksum: int
    """The CRC of the batch's bytes in the scratch file, which makes a sync needless."""
    position: int
    """How far the pass has come in the file."""


class _Columns:
    """What has arrived from one file."""

    def __init__(self) -> None:
        self.names, self.sizes, self.labels = PathList(), array("i"), array("i")
        self.places = array("q")
        self.problems: dict[int, str] = {}
        self.batches, self.position, self.is_whole = 0, 0, False


class ContainerFiles:
    """Rows count through the members of all files in order. Any thread may read them."""

    def __init__(self, path: Path, passes: Mapping[Path, Pass], options: SourceOptions) -> None:
        self.files, self.stamps = list(passes), part_stamps(list(passes))
        self._columns = [_Columns() for _ in passes]
        self._codes: dict[str, int] = {}
        self._scratch_bytes, self._lock = 0, threading.Lock()
        with ExitStack() as stack:
            journal = None
            if options.scratch:
                create_folder(options.scratch.parent)
                scratch = stack.enter_context(options.scratch.open("a+b"))
                journal = stack.enter_context(options.scratch.with_suffix(".log").open("a+b"))
                self._recover(path, [each.keywords for each in passes.values()], scratch, journal)
            else:
                stack.enter_context(atomic.writing_to(f"A copy in {tempfile.gettempdir()}"))
                scratch = stack.enter_context(tempfile.TemporaryFile())
            self._run(path, passes, None if options.only_counting else scratch, journal)
            self._scratch = os.dup(scratch.fileno())
            weakref.finalize(self, os.close, self._scratch)
        self.firsts = [0, *accumulate(len(each.sizes) for each in self._columns)]
        """The first row of each file, and then the number of rows."""
        self.is_copied = all(max(each.places, default=-1) < 0 for each in self._columns)
        """Whether every image lies in the scratch file."""
        self._open = lru_cache(most_open_files())(partial(_open_in_place, self.files))

    def __len__(self) -> int:
        return self.firsts[-1]

    def file_of(self, row: int) -> int:
        return bisect_right(self.firsts, row) - 1

    def name(self, row: int) -> str:
        number = self.file_of(row)
        return self._columns[number].names[row - self.firsts[number]]

    def names(self) -> Iterator[str]:
        for each in self._columns:
            yield from map(each.names.__getitem__, range(len(each.names)))

    def labels(self) -> tuple[np.ndarray, list[str]]:
        """Return each row's index into the distinct labels, and the text of those."""
        return np.concatenate([each.labels for each in self._columns]), list(self._codes)

    def read(self, row: int) -> bytes:
        number = self.file_of(row)
        columns, at = self._columns[number], row - self.firsts[number]
        if at in columns.problems:
            raise ImageError(columns.problems[at])
        place, size = columns.places[at], columns.sizes[at]
        if place < 0:
            return os.pread(self._scratch, size, ~place)
        with self._lock:
            file, archive = self._open(number)
            image = archive.read(place) if archive else None
        if image is None:
            image = os.pread(file.descriptor, size, place)
        facts = os.fstat(file.descriptor)
        if [facts.st_size, facts.st_mtime_ns] != self.stamps[number][1:]:
            raise UserError(f"{file.path} changed while it was read. Start again.")
        return image

    def _run(
        self,
        path: Path,
        passes: Mapping[Path, Pass],
        scratch: BinaryIO | None,
        journal: BinaryIO | None,
    ) -> None:
        """Read whatever has not arrived yet, with the files side by side."""
        numbers = {file: number for number, file in enumerate(self.files)}
        jobs = {
            file: partial(_batches, file, passes[file], skip=columns.batches)
            for file, columns in zip(self.files, self._columns, strict=True)
            if not columns.is_whole
        }
        total = sum(int(size) for _, size, _ in self.stamps)
        workers = min(rank_cpus(), _MOST_WORKERS, total // _BYTES_PER_WORKER)
        with (
            progress(f"Reading {path}", total) as advance,
            closing(side_by_side(jobs, workers)) as batches,
        ):
            advance(sum(each.position for each in self._columns))
            for file, (batch, images) in batches:
                if scratch and images:
                    if not (self._scratch_bytes or journal):
                        _check_temporary_room(path, total)
                    scratch.write(images)
                    scratch.flush()
                if journal:
                    journal.write(json.dumps([numbers[file], *batch]).encode() + b"\n")
                    journal.flush()
                advance(batch.position - self._columns[numbers[file]].position)
                self._add(numbers[file], batch)

    def _add(self, number: int, batch: _Batch) -> None:
        """Take a batch whose bytes lie next in the scratch file. An offset there is kept as ~n."""
        columns, codes = self._columns[number], self._codes
        for at, problem in enumerate(batch.problems, len(columns.sizes)):
            if problem:
                columns.problems[at] = problem
        for name, size, place in zip(batch.names, batch.sizes, batch.places, strict=True):
            columns.names.append(name)
            columns.places.append(~self._scratch_bytes if place == NO_PLACE else place)
            self._scratch_bytes += size * (place == NO_PLACE)
        columns.sizes.extend(batch.sizes)
        columns.labels.extend(codes.setdefault(label, len(codes)) for label in batch.labels)
        columns.batches += 1
        columns.position, columns.is_whole = batch.position, not batch.names

    def _recover(self, path: Path, how: object, scratch: BinaryIO, journal: BinaryIO) -> None:
        """Take the batches of an interrupted pass that are intact, and cut off the rest."""
        header = json.dumps([_VERSION, str(path.resolve()), self.stamps, how]).encode()
        journal.seek(0)
        scratch.seek(0)
        found, end = journal.readline(), 0
        if found == header + b"\n":
            end = journal.tell()
            with progress("Checking the interrupted conversion", _size_of(scratch)) as advance:
                for number, batch in _journal_batches(journal):
                    sizes = zip(batch.sizes, batch.places, strict=True)
                    images = scratch.read(sum(size for size, place in sizes if place == NO_PLACE))
                    if zlib.crc32(images) != batch.checksum:
                        break
                    self._add(number, batch)
                    end = journal.tell()
                    advance(len(images))
            whole = sum(each.is_whole for each in self._columns)
            log.info(f"Going on after {whole:,} of the {len(self.files):,} files of {path}.")
        elif found:
            log.info("%s or the options have changed, so it is read again.", path)
        for file, size in ((journal, end), (scratch, self._scratch_bytes)):
            file.seek(size)
            file.truncate()
        if not end:
            journal.write(header + b"\n")


def is_zip(file: Path) -> bool:
    return file.suffix.lower() == ".zip"


def _open_in_place(files: list[Path], number: int) -> tuple[OpenFile, OpenZip | None]:
    return OpenFile(files[number]), OpenZip(files[number]) if is_zip(files[number]) else None


def _batches(path: Path, read: Pass, *, skip: int) -> Iterator[tuple[_Batch, bytes]]:
    """Yield a file's batches after the first `skip`, each with its bytes for the scratch file."""

    def every_batch(file: BinaryIO) -> Iterator[tuple[_Batch, bytes]]:
        members, held, size = read(file), list[Member](), 0
        for member in members:
            held.append(member)
            size += len(member.data)
            if size >= _BATCH_BYTES or len(held) == _BATCH_MEMBERS:
                yield _batch_of(held, file)
                held, size = [], 0
        if held:
            yield _batch_of(held, file)
        yield _Batch([], [], [], [], [], checksum=0, position=path.stat().st_size), b""

    with path.open("rb", buffering=_BUFFER_BYTES) as file:
        yield from islice(every_batch(file), skip, None)


def _batch_of(members: list[Member], file: BinaryIO) -> tuple[_Batch, bytes]:
    names, sizes, data, places, problems, labels = map(list, zip(*members, strict=True))
    images = b"".join(data)
    position = 0 if file.closed else file.tell()
    return _Batch(names, sizes, places, problems, labels, zlib.crc32(images), position), images


def _journal_batches(journal: BinaryIO) -> Iterator[tuple[int, _Batch]]:
    """Yield each batch with its file's number, up to the first line that is incomplete."""
    while (line := journal.readline()).endswith(b"\n"):
        try:
            number, *fields = json.loads(line)
            yield number, _Batch(*fields)
        except (ValueError, TypeError):
            return


def _size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _check_temporary_room(path: Path, size: int) -> None:
    usage = shutil.disk_usage(folder := tempfile.gettempdir())
    if usage.total and size > usage.free:
        raise UserError(
            f"Reading {path} takes a scratch file of about {size_text(size)}, and {folder} has "
            f"{size_text(usage.free)} free. Set TMPDIR to a larger disk, or `convert` it first."
        )
