"""The images of a pair set or a pair list, and who is in them where their names tell."""

import logging
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import EncodedImages, Images
from oneflow_face.data.datasets.pairing import deal_folds, is_balanced
from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.pair_list import ListedPair, read_pair_list
from oneflow_face.data.formats.lists.table import read_rows
from oneflow_face.data.formats.pairs import PairSet
from oneflow_face.data.formats.source_paths import read_paths
from oneflow_face.data.images.file import read_image_file
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_FILE, _NUMBER, _BELOW_TOP = r"/[^/]*$", r"[_ -]?\d+\.\w+$", r"/.*$"
"""Each pattern is a part of a path whose removal may leave the person's name."""
_LFW_MATCH_OR_NOT = re.compile(r"[^/]+ \d+( [^/]+)? \d+")
_SAMPLED_ROWS = 50
_TWO_LINE_ROWS = 100_000
_MOST_FOLDERS = 20


@dataclass(frozen=True, eq=False)
class Pairs:
    images: Images
    rows: np.ndarray
    """(pairs, 2)"""
    same: np.ndarray
    originals: np.ndarray
    """For each image, the first row with the same one, so that it is embedded once."""

    def __getitem__(self, which: np.ndarray) -> "Pairs":
        return replace(self, rows=self.rows[which], same=self.same[which])

    def balanced(self, folds: int) -> "Pairs":
        """Return the pairs in balanced folds, in the order that the `pairs` command writes."""
        if len(self.same) < folds or is_balanced(self.same, folds):
            return self
        log.info("%s: dealing its pairs into %d balanced folds.", self.images.path, folds)
        return self[deal_folds(self.same, folds, 0)]


class _PackedImages(EncodedImages):
    """The images at some `places` of a pair set."""

    def __init__(
        self, path: Path, encoded: Sequence[bytes], places: Sequence[int], paths: Sequence[str]
    ) -> None:
        super().__init__(path, [encoded[place] for place in places])
        self.packed, self._places, self._paths = path, places, paths

    def source_path(self, row: int) -> str:
        return self._paths[self._places[row]] if self._paths else ""

    def name(self, row: int) -> str:
        return self.source_path(row) or f"image {self._places[row]}"

    def locate(self, row: int) -> str:
        return f"{self.path}: image {self._places[row]}, of pair {self._places[row] // 2}"


class ListedImages(Images):
    """The files that a list of pairs names, with their paths below `root`."""

    kind, knows_people = "list", False

    def __init__(self, path: Path, root: Path, files: list[Path]) -> None:
        self.path, self._root, self.files, self.labels = path, root, files, np.arange(len(files))

    def image(self, row: int) -> bytes:
        return read_image_file(self.files[row])

    def source_path(self, row: int) -> str:
        return Path(os.path.relpath(self.files[row], self._root)).as_posix()

    def locate(self, row: int) -> str:
        return str(self.files[row])


def packed_pairs(pair_set: PairSet, path: Path) -> Pairs:
    """Open a pair set. If its paths were stored, a file that is in many pairs has one row."""
    encoded = pair_set.images
    stored = read_paths(path, [len(each) for each in encoded])
    paths = [stored[place] for place in range(len(stored))] if stored else []
    digests = [sha256(each).digest() for each in encoded]
    firsts = first_mentions(zip(paths, digests, strict=True) if paths else range(len(encoded)))
    places, rows = np.unique(firsts, return_inverse=True)
    images = _PackedImages(path, encoded, places.tolist(), paths)
    originals = np.array(first_mentions(digests[place] for place in places))
    return _with_people(Pairs(images, rows.reshape(-1, 2), pair_set.same, originals))


def listed_pairs(path: Path, root: Path | None) -> Pairs:
    root, listed = find_listed(path, root)
    files: dict[Path, int] = {}
    rows = np.array(
        [[files.setdefault(file, len(files)) for file in (p.first, p.second)] for p in listed]
    )
    same, images = np.array([pair.same for pair in listed]), ListedImages(path, root, list(files))
    return _with_people(Pairs(images, rows, same, np.arange(len(files))))


def first_mentions(items: Iterable[Hashable]) -> list[int]:
    """Return, for each item, the position of the first item that equals it."""
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(item, place) for place, item in enumerate(items)]


def _with_people(pairs: Pairs) -> Pairs:
    """Label the images by person, if some reading of their paths agrees with every pair's flag."""
    images, (first, second) = pairs.images, pairs.rows.T
    paths = list(map(images.source_path, range(len(images))))
    for pattern in (_FILE, _NUMBER, _BELOW_TOP) if all(paths) else ():
        people = [re.sub(pattern, "", path) for path in paths]
        names, labels = np.unique(people, return_inverse=True)
        if np.array_equal(labels[first] == labels[second], pairs.same):
            images.labels, images.names = labels, dict(enumerate(_shortest(names.tolist())))
            images.knows_people = True
            break
    return pairs


def is_pair_list(path: Path) -> bool:
    """Tell whether a text file lists pairs, and not images with their labels."""
    rows = [cells for _, cells in islice(read_rows(path), _SAMPLED_ROWS)]
    counts = {sum(map(is_image_name, cells)) for cells in rows} - {0}
    if counts == {1}:
        return _has_two_lines_a_pair(path)
    # LFW's lines have no file names, but a name and then the numbers of its images.
    return bool(counts) or any(_LFW_MATCH_OR_NOT.fullmatch(" ".join(cells)) for cells in rows)


def _has_two_lines_a_pair(path: Path) -> bool:
    """Detect CPLFW's and CALFW's form, in which 0 marks two different people and is no label."""
    named = (cells for _, cells in read_rows(path) if any(map(is_image_name, cells)))
    rows = list(islice(named, _TWO_LINE_ROWS))
    if len(rows) % 2 or any(len(cells) != 2 for cells in rows):
        return False
    people = np.array([re.sub(f"{_FILE}|{_NUMBER}", "", name) for name, _ in rows])
    flags, different = np.array([flag for _, flag in rows]), people[0::2] != people[1::2]
    agree = (flags[0::2] == flags[1::2]) & (different == (flags[0::2] == "0"))
    return bool(agree.all() and different.any())


def find_listed(path: Path, root: Path | None) -> tuple[Path, list[ListedPair]]:
    """Return the images' folder, and the pairs of a list.

    Without a `root`, that folder is the list's own or, as in LFW's download, one inside it.
    """
    if root:
        return root, read_pair_list(path, root)
    try:
        return path.parent, read_pair_list(path, path.parent)
    except UserError:
        folders = list(islice(filter(Path.is_dir, path.parent.glob("[!.]*")), _MOST_FOLDERS + 1))
        found = []
        for folder in sorted(folders) if len(folders) <= _MOST_FOLDERS else ():
            with suppress(UserError):
                found.append((folder, read_pair_list(path, folder)))
        if not found:
            raise
    if len(found) > 1:
        raise UserError(
            f"both {found[0][0]} and {found[1][0]} hold the images of {path}. "
            "Choose with --root, or move the list into one of them."
        )
    log.info("%s: taking its images from %s.", path, found[0][0])
    return found[0]


def _shortest(people: list[str]) -> list[str]:
    """Drop the parent folders from people's names, if the names stay distinct."""
    short = [person.rsplit("/", 1)[-1] for person in people]
    return short if len(set(short)) == len(people) else people
