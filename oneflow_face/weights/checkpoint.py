"""A checkpoint on disk: safetensors files and, written last, the manifest that lists them.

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

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
BACKBONE = "backbone.safetensors"
OPTIMISER = "optimiser.safetensors"
FILES_AT_ONCE = 3
"""How many files are read or written in parallel, so that copies, checksums and I/O overlap."""

_HEAD_FILE = re.compile(r"head-(\d+)-(\d+)\.safetensors")
_ROW_TYPES = {"float32": "F32", "uint16": "U16"}

Buffer = bytes | memoryview
Item = TypeVar("Item")
Result = TypeVar("Result")


class DamagedCheckpointError(UserError):
    """A checkpoint is incomplete, or differs from what was written."""


class FileRecord(pydantic.BaseModel, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, *pieces: Buffer) -> "FileRecord":
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        return cls(size=sum(map(len, pieces)), sha256=digest.hexdigest())


class Manifest(pydantic.BaseModel, frozen=True):
    format_version: int = 1
    step: int
    position: int
    """Images taken from the stream of epochs so far."""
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
    # Write the lowest version that is read rightly. A reader of version 1 takes labels for class
    # ids, gives the head the backbone's optimiser, and knows only version 1 of a model.
    own_optimiser = manifest.settings.get("head_optimizer", "same") != "same"
    if manifest.kept_classes or own_optimiser or manifest.model.format_version > 1:
        fields["format_version"] = 2
    fields["sha256"] = _checksum(fields)
    atomic.write_text(folder / MANIFEST, json.dumps(fields, indent=1) + "\n")


def _checksum(fields: dict[str, Any]) -> str:
    others = {name: value for name, value in fields.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    """Read and check a manifest. Passwords in its settings are dropped, so that none is logged."""
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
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
    """Yield each file's checked bytes, while the next files are read in the background."""

    def fill(wanted: tuple[str, memoryview]) -> memoryview:
        name, data = wanted
        try:
            with (folder / name).open("rb") as file:
                same_size = file.readinto(data) == len(data) and not file.read(1)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{folder / name} is missing") from None
        if not same_size or FileRecord.of(data) != manifest.files[name]:
            raise DamagedCheckpointError(f"{folder / name} does not match its checksum")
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
