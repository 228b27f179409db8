"""Building a dataset out of sight, then moving it into its folder.

The folder may hold other things, the source among them, so entries move one by one, with the
training data last. A journal lets a move that was cut short be undone.
"""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from oneflow_face.data.formats.dataset_folder import SUCCESS
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.destination import PathLike, check_destination, check_not_input
from oneflow_face.system.lock import locked

log = logging.getLogger(__name__)

_WORK = ".converting"
_TRAINING_DATA = ("train", "train.rec")
_IN_A_PARTS_FOLDER = re.compile(rf"part-[0-9]+|{SUCCESS}|\..*")


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / _WORK
        self.new = self.work / "new"
        self.spools = self.work / "spools"
        self._old = self.work / "old"
        self._journal = self.work / "journal.json"

    def entries(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path != self.work)

    def check_free(
        self, names: Collection[str], inputs: Sequence[PathLike | None], overwrite: bool
    ) -> None:
        """Refuse to replace an input, a folder of anything but parts, or anything unasked."""
        for name in sorted(
            set(names) & set(self.entries()), key=_TRAINING_DATA.count, reverse=True
        ):
            path = self.folder / name
            check_not_input(path, inputs)
            inside = path.iterdir() if path.is_dir() else ()
            if other := next((p for p in inside if not _IN_A_PARTS_FOLDER.fullmatch(p.name)), None):
                raise UserError(
                    f"{path} is in the way and holds {other.name}, which is not a part. "
                    "Choose another DEST, or move that folder."
                )
            check_destination(path, inputs=(), overwrite=overwrite, folder=path.is_dir())

    def publish(self, replaced: Collection[str]) -> None:
        """Move `replaced` out, and everything in `new` in."""
        names = sorted((path.name for path in self.new.iterdir()), key=_TRAINING_DATA.count)
        leaving = sorted({*names, *replaced} & set(self.entries()), key=_TRAINING_DATA.count)
        self._old.mkdir()
        atomic.write_text(self._journal, json.dumps(names))
        for name in reversed(leaving):
            (self.folder / name).rename(self._old / name)
        for name in names:
            (self.new / name).rename(self.folder / name)
        atomic.sync(self.folder)
        self._journal.unlink()

    def clear_up(self, *, keep_spools: bool) -> None:
        """Undo an unfinished `publish`, and remove whatever else is left of a conversion."""
        if self._journal.exists():
            for name in reversed(json.loads(self._journal.read_text())):
                if not (self.new / name).exists() and (self.folder / name).exists():
                    (self.folder / name).rename(self.new / name)
            for path in sorted(self._old.iterdir(), key=lambda p: p.name in _TRAINING_DATA):
                path.rename(self.folder / path.name)
            self._journal.unlink()
        for path in (self.new, self._old) if keep_spools and self.spools.exists() else (self.work,):
            atomic.remove(path)


@contextmanager
def open_destination(folder: Path) -> Iterator[Destination]:
    """Lock the folder and make room to work in it. A refusal leaves it as it was found.

    After an interruption the spools stay, since they may be hours of work.
    """

    def refuse() -> None:
        raise UserError(f"Another process is writing to {folder}. Wait, or choose another DEST.")

    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    destination = Destination(folder)
    with locked(folder, refuse):
        inherited, keep_spools = destination.spools.exists(), True
        try:
            destination.clear_up(keep_spools=True)
            destination.new.mkdir(parents=True)
            with atomic.writing_to(folder):
                yield destination
            keep_spools = False
        except UserError:
            keep_spools = inherited
            raise
        finally:
            destination.clear_up(keep_spools=keep_spools)
            for path in made:
                with suppress(OSError):  # It is not empty after a success.
                    path.rmdir()
