"""A temporary local mirror of the small files of a run in a bucket.

It is made afresh from the store, and what changes in it is published. Of a checkpoint it has only
the manifest. Only `remove` takes anything from the store, whatever the mirror lacks.
"""

import os
import re
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from oneflow_face.data.formats import dataset_folder
from oneflow_face.system import atomic
from oneflow_face.system.bucket import Bucket
from oneflow_face.system.destination import create_folder
from oneflow_face.system.local_copy import copies_folder, make_copy_folder
from oneflow_face.training.run_folder import FILES, FOLDERS, PROBE
from oneflow_face.weights.checkpoint import MANIFEST, is_own_file
from oneflow_face.weights.run_files import CHECKPOINTS, LOCK, TRACKERS

_FETCHED = (*FILES, LOCK, TRACKERS, dataset_folder.NAME_MAP, dataset_folder.MANIFEST)
_CHECKPOINT_FILE = re.compile(rf"({CHECKPOINTS}/step-\d+(\.damaged-[0-9a-f]+)?)/([^/]+)")
_UNFINISHED = ".partial"
"""A checkpoint without a manifest has this suffix here, and none in the store."""


class Mirror:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._scratch = bucket, ExitStack()
        self.lock = threading.RLock()
        """Nothing is published while this is held."""
        create_folder(copies_folder())
        holder = self._scratch.enter_context(atomic.scratch(copies_folder() / "run"))
        self.path = make_copy_folder(holder, bucket.url)
        (self.path / LOCK).touch()
        self._fetch()
        self._published = self._stamps()

    def publish(self) -> None:
        """Upload what has changed.

        The lock file goes first, as it shows that a job wrote the rest. Manifests go last, so that
        a checkpoint always has its metrics.
        """
        with self.lock:
            changed = dict(self._stamps().items() - self._published.items())
            for path in sorted(
                changed, key=lambda path: (path.name != LOCK, path.name == MANIFEST)
            ):
                with suppress(FileNotFoundError):
                    self._bucket.write(self._name(path), [path.read_bytes()])
                    self._published[path] = changed[path]

    def is_published(self, path: Path) -> bool:
        return self._published.get(path) == _stamp(path)

    def remove(self, path: Path) -> None:
        """Remove from the store what a file or a checkpoint of the mirror stands for."""
        name = self._name(path)
        if path.parent.name == CHECKPOINTS:
            self._bucket.remove(f"{name}/{MANIFEST}")  # The rest then no longer counts.
            self._bucket.remove(*self._checkpoint_files(name))
        else:
            self._bucket.remove(name)

    def copy_checkpoint(self, checkpoint: Path, to: Path) -> None:
        """Copy a checkpoint's files within the store."""
        for name in self._checkpoint_files(self._name(checkpoint)):
            self._bucket.copy(name, f"{self._name(to)}/{Path(name).name}")

    def discard(self) -> None:
        self._scratch.close()

    def _fetch(self) -> None:
        """Fetch the small files. Empty files and folders stand for all else that the run wrote."""
        names = set(self._bucket.listing(recursive=False)).union(
            *map(self._bucket.listing, FOLDERS)
        )
        for name in names:
            path = self.path / name
            if found := _CHECKPOINT_FILE.fullmatch(name):
                folder, is_damaged, file = found.groups()
                counts = is_damaged or f"{folder}/{MANIFEST}" in names
                (self.path / (folder if counts else folder + _UNFINISHED)).mkdir(
                    parents=True, exist_ok=True
                )
                if file == MANIFEST:
                    self._bucket.download(name, path)
            elif name in _FETCHED:
                self._bucket.download(name, path)
            elif name.startswith(PROBE) or _is_trace(name):
                path.parent.mkdir(exist_ok=True)
                path.touch()

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """Return the size and time of each finished file."""
        stamps = {}
        for folder, _, files in os.walk(self.path):
            for path in (Path(folder, file) for file in files):
                parts = path.relative_to(self.path).parts
                is_temporary = any(each[0] == "." or each.endswith(_UNFINISHED) for each in parts)
                with suppress(FileNotFoundError):
                    if (parts == (LOCK,) or not is_temporary) and not path.is_symlink():
                        stamps[path] = _stamp(path)
        return stamps

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix().removesuffix(_UNFINISHED)

    def _checkpoint_files(self, folder: str) -> list[str]:
        inside = len(folder) + 1
        return [name for name in self._bucket.listing(folder) if is_own_file(name[inside:])]


def _is_trace(name: str) -> bool:
    """Tell whether a name is that of a file in TensorBoard's or the profiler's folder."""
    folder, _, file = name.partition("/")
    return folder != CHECKPOINTS and bool(re.fullmatch(r"[^/.][^/]*", file))


def _stamp(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns
