"""The folder that `convert` writes: what may be replaced in it, and how the new dataset moves in.

The dataset is built in a hidden subfolder. The folder may hold other things, the source among them,
so entries move in one by one, with the training data last. A journal lets a move that was cut short
be undone.
"""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from oneflow_face.data.datasets.ofrecord import parts_folder
from oneflow_face.data.datasets.open import Source
from oneflow_face.data.formats.dataset_folder import (
    MANIFEST,
    NAME_MAP,
    SKIPPED,
    SUCCESS,
    read_dataset_manifest,
    read_name_map,
)
from oneflow_face.data.formats.source_paths import SUFFIX, is_paths_file
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.options import ConvertOptions
from oneflow_face.system import atomic
from oneflow_face.system.destination import PathLike, check_destination, check_not_input
from oneflow_face.system.lock import locked

_WORK = ".converting"
_TRAINING_FILES = {"ofrecord": ["train"], "rec": ["train.rec", "train.idx", "property"]}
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
        """Refuse to replace an input or a folder of other files. The rest needs `overwrite`."""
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
        """Move the entries `replaced` out of the folder, and everything in `new` into it."""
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


def check_replaceable(
    target: Destination, sources: Sequence[Source], options: ConvertOptions
) -> set[str]:
    """Return the entries of the folder that the new dataset replaces, or refuse the folder."""
    if options.to == "folders":
        if target.entries():
            raise UserError(
                f"{target.folder} is not empty, and folders of images are never replaced, even "
                "with --overwrite. Choose another DEST."
            )
        return set()
    manifest = read_dataset_manifest(target.folder)
    earlier = set(map(str, manifest.get("files", [])))
    ours = earlier | ({MANIFEST} if manifest else set())
    packed = [_TRAINING_FILES[options.to][0], *options.held_out_names]
    tables = {MANIFEST, NAME_MAP, SKIPPED, *(name + SUFFIX for name in packed)}
    in_place = any(each.folder.samefile(target.folder) for each in sources)
    if in_place and _is_users_name_map(target.folder) and read_name_map(target.folder / NAME_MAP):
        tables.remove(NAME_MAP)
    # A file of source paths may also have been written by `pairs`.
    ours |= {name for name in tables if is_paths_file(target.folder / name)}
    if foreign := sorted(tables & set(target.entries()) - ours):
        raise UserError(
            f"{target.folder / foreign[0]} is in the way: no conversion wrote it, so even "
            "--overwrite leaves it. Move it, or choose another DEST."
        )
    names = {*tables, *_TRAINING_FILES[options.to], *packed, *earlier}
    prefix = options.reading.source_prefix
    inputs = [parts_folder(source.path, prefix) or source.path for source in sources]
    others = [options.reading.landmarks, options.fixes, options.detector]
    target.check_free(names, [*inputs, *others], options.overwrite)
    return names


def _is_users_name_map(folder: Path) -> bool:
    written = read_dataset_manifest(folder).get("files", [])
    return (folder / NAME_MAP).is_file() and NAME_MAP not in written


def keeps_name_map(folder: Path, *, renumbered: bool) -> bool:
    """Say whether the folder has the user's own `classes.csv`, and refuse new labels if so."""
    if (is_users := _is_users_name_map(folder)) and renumbered:
        raise UserError(
            f"This conversion gives people new labels, and would replace {folder / NAME_MAP}, "
            "which names them by their old ones. Choose another DEST."
        )
    return is_users


def check_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:
        raise UserError(
            f"The dataset needs over {needed / 2**20:,.0f} MiB, and {folder} has "
            f"{usage.free / 2**20:,.0f} MiB free. Make room, or choose another DEST."
        )
