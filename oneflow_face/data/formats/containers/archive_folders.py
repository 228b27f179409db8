"""The folders that the names in archives describe, listed as `scan_folder` lists those on disk."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from posixpath import commonpath

import numpy as np

from oneflow_face.data.formats.containers.series import folder_split
from oneflow_face.data.formats.image_folder import (
    HIDDEN,
    IN_NOBODYS_FOLDER,
    NOT_AN_IMAGE,
    FolderScan,
    Skipped,
    is_hidden,
    is_image_name,
    natural_key,
    why_unsupported,
)


class ArchiveFolders:
    """A member is a number, with a `name` and a place that `locate` gives for messages.

    `firsts` has each archive's first member, and then their number. People lie `depth` deep.
    Without labels, every image counts, also those of other splits and those outside all folders.
    """

    def __init__(
        self,
        name: Callable[[int], str],
        firsts: Sequence[int],
        locate: Callable[[int], str],
        depth: int,
        *,
        labelled: bool,
    ) -> None:
        self._name, self._firsts, self._locate, self._depth = name, firsts, locate, depth
        self._others: set[str] = set()
        self.other_splits: tuple[str, ...] = ()
        """The folders, such as `test/`, that are left out because `train/` lies beside them."""
        self.top = self._find_top(labelled)
        if labelled:
            self._keep_training_split()
        """The folders that only wrap the images. Paths start below them."""

    def has(self, path: str) -> bool:
        """Tell whether `scan` passed a file that is no image at this path."""
        return self.top + path in self._others

    def scan(self, apart: Sequence[str] = ()) -> tuple[FolderScan, np.ndarray]:
        """Return the people's images, and the member that each is.

        A folder that several archives have is one person, unless `apart` has the archives' names.
        """
        scan, ordered = FolderScan(), array("q")
        people: dict[str, dict[int, array[int]]] = defaultdict(dict)
        for archive, member, parts in self._visible(scan.skipped):
            if not is_image_name(parts[-1]):
                self._others.add(self._name(member))
                scan.skipped.append(Skipped(self._locate(member), NOT_AN_IMAGE))
            elif len(parts) <= self._depth:
                scan.loose_images += 1
                scan.skipped.append(Skipped(self._locate(member), IN_NOBODYS_FOLDER))
            else:
                archives = people["/".join(parts[: self._depth])]
                archives.setdefault(archive, array("q")).append(member)
        for person in sorted(people, key=_path_key):
            archives = people.pop(person)
            groups: dict[str, list[int]] = defaultdict(list)
            for archive, members in archives.items():
                name = f"{apart[archive]}/{person}" if apart and len(archives) > 1 else person
                groups[name] += self._in_order(members, scan.skipped)
            for name, own in groups.items():
                scan.people.append(name)
                scan.counts.append(len(own))
                ordered.extend(own)
        for member in ordered:
            scan.paths.append(self._name(member)[len(self.top) :])
        return scan, np.asarray(ordered)

    def every_image(self) -> tuple[np.ndarray, list[Skipped]]:
        """Return the members that are images, at any depth, and the pictures that are not read."""
        skipped, ordered = list[Skipped](), array("q")
        folders: dict[tuple[str, int], array[int]] = defaultdict(lambda: array("q"))
        for archive, member, parts in self._visible([]):
            if is_image_name(parts[-1]):
                folders[parts[0], archive].append(member)
            elif reason := why_unsupported(parts[-1]):
                skipped.append(Skipped(self._locate(member), reason))
        for key in sorted(folders, key=lambda key: natural_key(key[0])):
            ordered.extend(self._in_order(folders.pop(key), skipped))
        return np.asarray(ordered), skipped

    def _find_top(self, labelled: bool) -> str:
        """Find the folders that all images lie in, but leave enough of them to name a person."""
        shared, deepest = None, 0
        for folder in self._image_folders():
            if folder:
                shared = folder if shared is None else commonpath([shared, folder])
                deepest = max(deepest, folder.count("/") + 1)
            elif not labelled:
                return ""
        parts = shared.split("/") if shared else []
        return "".join(f"{part}/" for part in parts[: max(deepest - self._depth, 0)])

    def _keep_training_split(self) -> None:
        """Go down into `train/`, if the folders below the top are splits that hold people."""
        splits: dict[str, str] = {}
        for folder in filter(None, self._image_folders()):
            name, _, below = folder.removeprefix(self.top).partition("/")
            if not (below and (split := folder_split(Path(name)))):
                return
            splits[f"{self.top}{name}/"] = split
        training = [folder for folder, split in splits.items() if split == "train"]
        if len(training) == 1:
            (self.top,) = training
            self.other_splits = tuple(sorted(splits.keys() - {self.top}))

    def _image_folders(self) -> Iterator[str]:
        """Yield the folder of each run of images that are not hidden."""
        last = None
        for name in filter(is_image_name, map(self._name, range(self._firsts[-1]))):
            folder, _, file = name.rpartition("/")
            if folder != last and not is_hidden(file):
                last = folder
                if not any(map(is_hidden, folder.split("/"))):
                    yield folder

    def _visible(self, skipped: list[Skipped]) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the archive, the number and the path's parts of each member that is not hidden."""
        for archive, (first, stop) in enumerate(pairwise(self._firsts)):
            for member in range(first, stop):
                if (name := self._name(member)).startswith(self.other_splits):
                    continue
                parts = name.removeprefix(self.top).split("/")
                if any(map(is_hidden, parts)):
                    skipped.append(Skipped(self._locate(member), HIDDEN))
                else:
                    yield archive, member, parts

    def _in_order(self, members: Sequence[int], skipped: list[Skipped]) -> list[int]:
        """Sort members of one archive by path. Of two with one name, unpacking keeps the later."""
        latest = {self._name(member): member for member in members}
        if len(latest) < len(members):
            replaced = sorted(set(members) - set(latest.values()))
            skipped += (
                Skipped(self._locate(each), "a later file has its name") for each in replaced
            )
        return [latest[name] for name in sorted(latest, key=_path_key)]


def _path_key(path: str) -> list[tuple[list[str | int], str]]:
    return list(map(natural_key, path.split("/")))
