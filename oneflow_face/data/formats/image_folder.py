"""A folder for each person, with that person's images inside."""

import os
import re
import unicodedata
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".pgm", ".ppm", ".bmp", ".webp"),
    *(".jfif", ".jpe", ".tif", ".tiff", ".avif", ".heic", ".heif"),
)

_DIGITS = re.compile(r"([0-9]{1,200})")
_THREADS = 8
_PEOPLE_AT_ONCE = 1024


class Skipped(NamedTuple):
    where: str
    reason: str


class PathList:
    """Tens of millions of relative paths in one buffer, with no Python object for each."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def append(self, path: str) -> None:
        self._text += path.encode(errors="surrogateescape")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode(errors="surrogateescape")


@dataclass(frozen=True)
class FolderScan:
    root: Path
    people: list[str]
    """The folders that hold images, in `natural_order`."""
    paths: PathList
    """Every image, relative to the root, grouped by person."""
    labels: np.ndarray
    """For each path, its person's position in `people`."""
    skipped: list[Skipped]

    def files(self, person: int) -> list[Path]:
        rows = range(*np.searchsorted(self.labels, np.array([person, person + 1], np.int32)))
        return [self.root / self.paths[row] for row in rows]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort as people count (s2 before s10), alike on every system and in every locale."""

    def key(name: str) -> tuple[list[str | int], str]:
        pieces = _DIGITS.split(unicodedata.normalize("NFC", name))
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name

    return sorted(names, key=key)


def scan_folder(root: Path) -> FolderScan:
    """List the images, at any depth below each person's folder, without opening them."""
    candidates, skipped = _top_level(root)
    people, paths, counts = [], PathList(), []
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(candidates), _PEOPLE_AT_ONCE):
            batch = candidates[start : start + _PEOPLE_AT_ONCE]
            found = pool.map(partial(_scan_person, root), batch)
            for person, (images, left_out) in zip(batch, found, strict=True):
                skipped += left_out
                if images:
                    people.append(person)
                    counts.append(len(images))
                for image in images:
                    paths.append(image)
    if not people:
        raise UserError(
            f"{root} has no folders with images in them. Put each person's images in a folder "
            "of their own, or give a list of paths and labels."
        )
    labels = np.repeat(np.arange(len(people), dtype=np.int32), counts)
    return FolderScan(root, people, paths, labels, skipped)


def _top_level(root: Path) -> tuple[list[str], list[Skipped]]:
    people, skipped = [], []
    with os.scandir(root) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                skipped.append(Skipped(entry.path, "a hidden or system file"))
            elif entry.is_dir():
                people.append(entry.name)
            else:
                skipped.append(Skipped(entry.path, "not in a person's folder"))
    return natural_order(people), sorted(skipped)


def _scan_person(root: Path, folder: str) -> tuple[list[str], list[Skipped]]:
    try:
        with os.scandir(root / folder) as found:
            entries = {entry.name: entry for entry in found}
    except OSError as error:
        return [], [Skipped(str(root / folder), f"cannot be listed: {error.strerror}")]
    images: list[str] = []
    skipped: list[Skipped] = []
    for name in natural_order(entries):
        entry = entries[name]
        if is_hidden(name):
            skipped.append(Skipped(entry.path, "a hidden or system file"))
        elif entry.is_dir(follow_symlinks=False):
            deeper, left_out = _scan_person(root, f"{folder}/{name}")
            images += deeper
            skipped += left_out
        elif is_image_name(name):
            images.append(f"{folder}/{name}")
        else:
            skipped.append(Skipped(entry.path, "not an image file"))
    if not images:
        skipped.append(Skipped(str(root / folder), "a folder with no images"))
    return images, skipped


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db")
