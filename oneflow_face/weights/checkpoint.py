"""A checkpoint on disk: safetensors files and, written last, the manifest that lists them.

It belongs to no rank count and no engine. The head is cut into files by class range.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy

from oneflow_face.config.secrets import without_passwords
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.system import atomic

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BACKBONE = "backbone.safetensors"
OPTIMISER = "optimiser.safetensors"

_HEAD_FILE = re.compile(r"head-(\d+)-(\d+)\.safetensors")


class DamagedCheckpointError(UserError):
    """A checkpoint is incomplete, or differs from what was written."""


class FileRecord(pydantic.BaseModel, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "FileRecord":
        return cls(size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Manifest(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    step: int
    position: int
    """Images taken from the stream of epochs so far."""
    num_classes: int
    model: ModelSpec
    fingerprint: str
    """The dataset's."""
    names: str | None = None
    """A checksum of the dataset's class names, if it has any."""
    score: float | None = None
    """The mean of the validation sets' headline figures at this step."""
    bad_images: tuple[str, ...] = ()
    settings: dict[str, Any]
    files: dict[str, FileRecord] = {}

    @property
    def embedding_size(self) -> int:
        return self.model.embedding_size

    def head_files(self, start: int, stop: int) -> list[tuple[int, int, str]]:
        """The class range and name of each file that holds classes of [start, stop), in order."""
        matches = filter(None, map(_HEAD_FILE.fullmatch, self.files))
        ranges = sorted((int(match[1]), int(match[2]), match[0]) for match in matches)
        return [(first, end, name) for first, end, name in ranges if first < stop and end > start]


def head_file(start: int, stop: int) -> str:
    return f"head-{start}-{stop}.safetensors"


def is_own_file(name: str) -> bool:
    """Whether a save writes a file of this name into a checkpoint, if only for a moment."""
    named = name in (MANIFEST, BACKBONE, OPTIMISER) or name.startswith(f".{MANIFEST}.")
    return named or bool(_HEAD_FILE.fullmatch(name))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    fields["sha256"] = _checksum(fields)
    atomic.write_text(folder / MANIFEST, json.dumps(fields, indent=1) + "\n")


def _checksum(fields: dict[str, Any]) -> str:
    others = {name: value for name, value in fields.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    """Without any password that its settings hold, so that none reaches a log or a new file."""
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


def read_file(folder: Path, manifest: Manifest, name: str) -> bytes:
    """A file's bytes, checked against the manifest."""
    try:
        data = (folder / name).read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{folder / name} is missing") from None
    if FileRecord.of(data) != manifest.files[name]:
        raise DamagedCheckpointError(f"{folder / name} does not match its checksum")
    return data


def cut_rows(data: bytes, first: int, start: int, stop: int) -> tuple[int, dict[str, np.ndarray]]:
    """What a head file that begins at class `first` holds of [start, stop), and its first class."""
    skip = max(start - first, 0)
    arrays = safetensors.numpy.load(data)
    return first + skip, {name: rows[skip : stop - first] for name, rows in arrays.items()}


def read_rows(
    folder: Path, manifest: Manifest, start: int, stop: int
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """`centres` and `velocity` of classes [start, stop), a file at a time, by first class id."""
    for first, _, name in manifest.head_files(start, stop):
        yield cut_rows(read_file(folder, manifest, name), first, start, stop)
