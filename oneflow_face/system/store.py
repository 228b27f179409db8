"""Where a run's files live: in a folder, or at a URL. Names are relative, with `/` between."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from oneflow_face.system import atomic
from oneflow_face.system.bucket import Bucket
from oneflow_face.system.checksum import Buffer
from oneflow_face.system.urls import is_url


class Store(Protocol):
    """Its text is its path or URL. Reading a file that is not there raises FileNotFoundError."""

    def is_readable(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def read_into(self, name: str, buffer: memoryview) -> bool:
        """Fill the buffer, and return whether the file has exactly its size."""

    def write(self, name: str, pieces: Sequence[Buffer]) -> None:
        """Write a file that survives a power cut. It may be torn if this does not return."""

    def writing_locally(self, name: str) -> AbstractContextManager[Path]:
        """Yield a local path for the block to write the file to."""

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""


def open_store(place: str | Path) -> Store:
    return Bucket(place) if is_url(place) else Folder(Path(place))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def is_readable(self, name: str) -> bool:
        return os.access(self._path / name, os.R_OK)

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def read_into(self, name: str, buffer: memoryview) -> bool:
        with (self._path / name).open("rb") as file:
            return file.readinto(buffer) == len(buffer) and not file.read(1)

    def write(self, name: str, pieces: Sequence[Buffer]) -> None:
        with (self._path / name).open("wb") as file:
            file.writelines(pieces)
        atomic.sync(self._path / name)

    @contextmanager
    def writing_locally(self, name: str) -> Iterator[Path]:
        yield self._path / name

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
