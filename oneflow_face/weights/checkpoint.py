"""A checkpoint: safetensors files and, written last, the manifest that lists them.

It belongs to no rank count and no engine. The head is cut into files by class range.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic

from oneflow_face.config.secrets import without_passwords
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.system import atomic
from oneflow_face.system.background import in_thread
from oneflow_face.system.checksum import Buffer, xxh128
from oneflow_face.system.local_copy import origin_of
from oneflow_face.system.store import open_store

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
BACKBONE = "backbone.safetensors"
OPTIMISER = "optimiser.safetensors"
FILES_AT_ONCE = 3
"""How many files are read or written in parallel, so that copies, checksums and I/O overlap."""

_HEAD_FILE = re.compile(r"head-(\d+)-(\d+)\.safetensors")
_ROW_TYPES = {"float32": "F32", "uint16": "U16"}

Item = TypeVar("Item")
Result = TypeVar("Result")


class DamagedCheckpointError(UserError):
    """A checkpoint is incomplete, or differs from what was written."""


class FileRecord(pydantic.BaseModel, frozen=True):
    size: int
    xxh128: str | None = None
    sha256: str | None = None
    """Formats 1 and 2 have this checksum instead."""

    @classmethod
    def of(cls, *pieces: Buffer) -> "FileRecord":
        return cls(size=sum(map(len, pieces)), xxh128=xxh128(pieces))

    def matches(self, data: Buffer) -> bool:
        if self.sha256:
            return hashlib.sha256(data).hexdigest() == self.sha256
        return xxh128([data]) == self.xxh128


class Manifest(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    step: int
    position: int
    """Images taken from the stream of epochs so far."""
    global_batch: int | None = None
    """Images in one step. Before format 3, the settings alone say it."""
    num_classes: int
    model: ModelSpec
    fingerprint: str
    """The fingerprint of the training set."""
    names: str | None = None
    """A checksum of the class names, if there are any."""
    kept_classes: int = 0
    """How many of the first classes `head_init=keep` took from an earlier run."""
    labels_are_ids: bool = False
    """Whether the dataset's labels are the class ids although the head grew."""
    rowwise_lr: float = 1.0
    """The run's rate for `head_optimizer=rowwise` without `head_lr`. Version 0.1 had 1."""
    score: float | None = None
    """The mean of the validation sets' headline figures at this step."""
    bad_images: tuple[str, ...] = ()
    settings: dict[str, Any]
    files: dict[str, FileRecord] = {}

    @property
    def embedding_size(self) -> int:
        return self.model.embedding_size

    def head_files(self, start: int, stop: int) -> list[tuple[int, int, str]]:
        """List the class range and name of each file that overlaps [start, stop), in order."""
        matches = filter(None, map(_HEAD_FILE.fullmatch, self.files))
        ranges = sorted((int(match[1]), int(match[2]), match[0]) for match in matches)
        return [
            (first, end, name) for first, end, name in ranges if max(first, start) < min(end, stop)
        ]


def head_file(start: int, stop: int) -> str:
    return f"head-{start}-{stop}.safetensors"


def is_own_file(name: str) -> bool:
    """Whether a save writes a file of this name into a checkpoint, if only for a moment."""
    named = name in (MANIFEST, BACKBONE, OPTIMISER) or name.startswith(f".{MANIFEST}.")
    return named or bool(_HEAD_FILE.fullmatch(name))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    fields["files"] = {
        name: record.model_dump(exclude_none=True) for name, record in manifest.files.items()
    }
    fields["sha256"] = _checksum(fields)
    atomic.write_text(folder / MANIFEST, json.dumps(fields, indent=1) + "\n")


def _checksum(fields: dict[str, Any]) -> str:
    others = {name: value for name, value in fields.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    """Read and check a manifest. Passwords in its settings are dropped, so that none is logged."""
    store = open_store(folder)
    path = f"{store}/{MANIFEST}"
    try:
        fields = json.loads(store.read(MANIFEST))
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {fields['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade oneflow-face."
            )
        if fields.get("sha256") not in (None, _checksum(fields)):
            raise DamagedCheckpointError(f"{path} does not match its checksum")
        manifest = Manifest.model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(f"{folder} has no {MANIFEST}, so it is not whole") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpointError(f"{path} is not a checkpoint's manifest") from None
    ranges = manifest.head_files(0, manifest.num_classes)
    starts, stops = [first for first, _, _ in ranges], [end for _, end, _ in ranges]
    whole_head = [*starts, manifest.num_classes] == [0, *stops]
    if not (whole_head and {BACKBONE, OPTIMISER} <= manifest.files.keys()):
        raise DamagedCheckpointError(f"{path} does not list every file of a checkpoint")
    return manifest.model_copy(update={"settings": without_passwords(manifest.settings)})


def read_file(folder: Path, manifest: Manifest, name: str) -> memoryview:
    """Read a file's bytes, and check them against the manifest."""
    return next(read_files(folder, manifest, [name]))


def read_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> Iterator[memoryview]:
    """Yield each file's checked bytes, while the next files are read in the background.

    The local copy of a run at a URL has only its small files, so the others come from there.
    """
    here, origin = open_store(folder), open_store(origin_of(folder))

    def fill(wanted: tuple[str, memoryview]) -> memoryview:
        name, data = wanted
        try:
            same_size = (here if here.is_readable(name) else origin).read_into(name, data)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{origin}/{name} is missing") from None
        if not (same_size and manifest.files[name].matches(data)):
            raise DamagedCheckpointError(f"{origin}/{name} does not match its checksum")
        return data

    # The caller's thread allocates the buffers, as malloc would keep a pool for each other thread.
    # NumPy allocates them in huge pages, which spares most page faults.
    buffers = ((name, np.empty(manifest.files[name].size, np.uint8).data) for name in names)
    return map_in_threads(fill, buffers)


def map_in_threads(work: Callable[[Item], Result], files: Iterable[Item]) -> Iterator[Result]:
    """Map `work` over `files` in order, taking the next only when one of the threads is free."""
    running: deque[Future[Result]] = deque()
    try:
        for file in files:
            running.append(in_thread(work, file))
            if len(running) == FILES_AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


def pack_rows(rows: Mapping[str, np.ndarray]) -> list[Buffer]:
    """Serialise a head file as a header and views of `rows`, which safetensors would copy."""
    header, pieces, size = {}, [], 0
    for name in sorted(rows, key=lambda name: -rows[name].itemsize):  # This aligns them all.
        array = rows[name]
        header[name] = {
            "dtype": _ROW_TYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (size, size := size + array.nbytes),
        }
        pieces.append(array.ravel().view(np.uint8).data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *pieces]


def cut_rows(data: Buffer, first: int, start: int, stop: int) -> tuple[int, dict[str, np.ndarray]]:
    """Return the first class and views of the rows that a head file holds of [start, stop).

    `first` is the class that the file begins with.
    """
    skip, body = max(start - first, 0), 8 + int.from_bytes(data[:8], "little")
    types, rows = {code: name for name, code in _ROW_TYPES.items()}, {}
    for name, entry in json.loads(bytes(data[8:body])).items():
        array = np.ndarray(
            entry["shape"], types[entry["dtype"]], data, body + entry["data_offsets"][0]
        )
        rows[name] = array[skip : stop - first]
    return first + skip, rows


def read_rows(
    folder: Path, manifest: Manifest, start: int, stop: int
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Yield each file's first class, centres and optimiser state, within [start, stop)."""
    for first, _, name in manifest.head_files(start, stop):
        yield cut_rows(read_file(folder, manifest, name), first, start, stop)
