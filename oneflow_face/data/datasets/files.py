"""Loose image files: a folder per person, a list, or images with no labels."""

import logging
import os
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Reader
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.image_folder import (
    IMAGE_SUFFIXES,
    PathList,
    Skipped,
    is_hidden,
    is_image_name,
    natural_order,
    scan_folder,
)
from oneflow_face.data.formats.labels import MAX_LABEL, checked_label
from oneflow_face.data.formats.lists.image_list import ImageList
from oneflow_face.data.formats.lists.landmarks import check_faces, landmark_key, read_landmarks
from oneflow_face.data.formats.lists.table import Table, parse_number
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.data.images.file import ImageError, read_image_file
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_NO_LANDMARKS = [float("nan")] * 10
_OTHER_PICTURES = {
    *(".gif", ".jp2", ".j2k", ".jxl", ".jxr", ".psd", ".tga", ".pbm", ".pnm", ".pcx", ".exr"),
    *(
        ".hif",
        ".mpo",
        ".dcm",
        ".dng",
        ".raw",
        ".cr2",
        ".cr3",
        ".nef",
        ".arw",
        ".orf",
        ".raf",
        ".rw2",
    ),
}
_PROBES = 100
_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:[.,]0*)?")


class LooseImages(Reader):
    """A file for each image, named by its path from `folder`."""

    folder: Path
    paths: PathList

    def file(self, row: int) -> Path:
        relative = self.paths[row]
        if not relative.isascii():
            # macOS and other systems spell the same accented name in different ways.
            nfc, nfd = (unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))
            present = (name for name in (relative, nfc, nfd) if os.path.lexists(self.folder / name))
            relative = next(present, relative)
        return self.folder / relative

    def image(self, row: int) -> bytes:
        return read_image_file(self.file(row))

    def source_path(self, row: int) -> str:
        return self.paths[row]

    @property
    def has_paths(self) -> bool:
        return True

    def locate(self, row: int) -> str:
        return str(self.folder / self.paths[row])

    def add_landmarks(self, path: Path) -> None:
        """Take the landmarks that a separate file gives for these images."""
        # Hashes stand in for the keys, so that there is no Python object for each image.
        keys, points = array("q"), array("f")
        for key, numbers in read_landmarks(path):
            keys.append(hash(key))
            points.extend(numbers)
        wanted = _hashes(lambda row: landmark_key(self.name(row)), len(self))
        order = np.argsort(keys, kind="stable")
        found = np.isin(wanted, keys)
        if not found.any():
            raise UserError(
                f"{path} has landmarks for none of the images in {self.path}. "
                f"Its paths must be written like {self.name(0)}."
            )
        landmarks = np.full((len(self), 5, 2), np.nan, np.float32)
        if self.landmarks is not None:
            landmarks[:] = self.landmarks
        rows = order[np.searchsorted(keys, wanted[found], sorter=order)]
        landmarks[found] = np.asarray(points).reshape(-1, 5, 2)[rows]
        check_faces(landmarks, path)
        if repeats := int(np.count_nonzero(np.diff(np.asarray(keys)[order]) == 0)):
            log.warning("%s repeats an image on %d lines. Its first line is used.", path, repeats)
        if missing := int(np.isnan(landmarks[:, 0, 0]).sum()):
            log.warning("%s has no landmarks for %d images, which are used whole.", path, missing)
        self.landmarks = landmarks


class FolderImages(LooseImages):
    kind = "folders"
    numbered = False
    takes = ("landmarks", "person_depth", "shared_names", "max_missing")

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        return path if path.is_dir() else None

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        try:
            scan = scan_folder(path)
        except UserError as error:
            raise UserError(
                f"{error} It has no parts either; if theirs is not `part-`, give their prefix "
                "(--source-prefix to `convert`, or part_name_prefix in a config)."
            ) from None
        self.path = self.folder = path
        self.paths, self.labels, self.names = scan.paths, scan.labels, dict(enumerate(scan.people))
        taken = {str(file) for each in self.pair_sets for file in (each, paths_file(each))}
        self.skipped = [each for each in scan.skipped if Path(each.where).as_posix() not in taken]
        if all(scan.paths[row].count("/") > 1 for row in _probes(len(self))):
            log.warning(
                "The images in %s lie two or more folders deep, like %s, and each top folder "
                "counts as one person. If they are groups of people, give the groups to `convert` "
                "as its sources.",
                *(path, scan.paths[0]),
            )


class UnlabelledImages(LooseImages):
    """One image, or those at any depth in a folder. All have label 0."""

    kind = "images"
    numbered = False
    takes = ("landmarks",)

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        fits = path.is_dir() or is_image_name(path.name)
        return path if fits and not options.labelled else None

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        self.path, self.paths = path, PathList()
        self.folder = self.root
        skipped = []
        for file in _walk(path, ()) if path.is_dir() else [path]:
            if is_image_name(file.name):
                self.paths.append(file.relative_to(self.folder).as_posix())
            elif file.suffix.lower() in _OTHER_PICTURES:
                skipped.append(Skipped(str(file), "this format is not read; save it as JPEG"))
        self.skipped = skipped
        if not len(self.paths):
            raise UserError(
                f"{path} holds no parts and no {', '.join(sorted(IMAGE_SUFFIXES))} files. "
                "Give a folder of images, or the folder that `oneflow-face convert` wrote."
            )
        self.labels = np.zeros(len(self.paths), np.int32)


class ListImages(LooseImages):
    kind = "list"
    takes = ("root", "label_column", "landmarks", "shared_names", "max_missing")

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        folder = Path(options.root).expanduser() if options.root else path.parent
        entries = ImageList(path, folder, options.label_column, options.labelled)
        self.label_column = entries.label_column
        paths, lines, spellings, points = PathList(), array("q"), array("i"), array("f")
        firsts: dict[str, tuple[int, int]] = {}  # label as written -> (its number, first line)
        boxes = 0
        for entry in entries:
            if entry.landmarks:
                points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10) + entry.landmarks)
            paths.append(entry.path)
            lines.append(entry.line)
            spellings.append(firsts.setdefault(entry.label, (len(firsts), entry.line))[0])
            boxes += entry.has_only_box
        self.path, self.folder, self.paths, self._lines = path, folder, paths, np.asarray(lines)
        self._check_folder()
        if boxes:
            log.warning(
                "%s: %d images have a box but no landmarks, and are used whole.", path, boxes
            )
        if points:
            points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10))
            self.landmarks = np.asarray(points).reshape(-1, 5, 2)
            check_faces(self.landmarks, path)
        first_lines = {text: line for text, (_, line) in firsts.items()}
        numbers, self.names = _number_labels(entries.table, first_lines)
        self.labels, self.numbered = numbers[np.asarray(spellings)], not self.names
        self._drop_repeats()
        if options.labelled:
            self._say_labels(len(np.unique(numbers)), next(iter(firsts)))

    def _say_labels(self, people: int, example: str) -> None:
        log.info(
            "%s: the labels are from %s, like %r: %s images of %s people.",
            *(self.path, self.label_column, example[:50], f"{len(self):,}", f"{people:,}"),
        )
        if 2 < people == len(self):
            log.warning(
                "%s gives each image a label of its own. If %s does not say who is in the image, "
                "choose another with --label-column.",
                *(self.path, self.label_column),
            )

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[row]}: {self.paths[row]}"

    @property
    def pair_sets(self) -> list[Path]:
        """A list may lie anywhere, so the sets beside it need not be its own."""
        return []

    def _check_folder(self) -> None:
        if not len(self.paths):
            raise UserError(f"{self.path} lists no images. Each line needs a path and a label.")
        for row in _probes(len(self.paths)):
            try:
                self.image(row)
                return
            except ImageError as error:
                problem = f"{self.file(row)}: {error}"
        raise UserError(
            f"The images that {self.path} lists cannot be read ({problem}). "
            "Give the folder that its paths start from with --root, or move the list there."
        )

    def _drop_repeats(self) -> None:
        """Keep the first mention of each face, so that none can land in two splits."""
        hashes = _hashes(self.name, len(self))
        ordered = np.sort(hashes)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        if not len(repeated):
            return
        firsts: dict[tuple[str, bytes], int] = {}
        repeats = []
        # np.isin would sort a copy of all the hashes.
        is_repeated = repeated.take(np.searchsorted(repeated, hashes), mode="clip") == hashes
        for row in np.flatnonzero(is_repeated).tolist():
            # One photo may show several people, told apart by their landmarks.
            face = b"" if self.landmarks is None else self.landmarks[row].tobytes()
            first = firsts.setdefault((self.paths[row], face), row)
            if self.labels[first] != self.labels[row]:
                raise UserError(
                    f"{self.locate(row)} was listed with another label before "
                    f"({self.locate(first)}). Remove one of the two lines."
                )
            if first != row:
                repeats.append(row)
        if not repeats:
            return
        self.skipped = [Skipped(self.locate(row), "listed before") for row in repeats]
        kept, paths = np.delete(np.arange(len(self)), repeats), PathList()
        for row in map(int, kept):
            paths.append(self.paths[row])
        self.paths, self.labels, self._lines = paths, self.labels[kept], self._lines[kept]
        if self.landmarks is not None:
            self.landmarks = self.landmarks[kept]


def _number_labels(table: Table, first_lines: dict[str, int]) -> tuple[np.ndarray, dict[int, str]]:
    """Labels that are all numbers stand for themselves. Otherwise all of them are names."""
    path = table.path
    numbers = [number for text in first_lines if (number := parse_number(text)) is not None]
    if len(numbers) == len(first_lines):
        ids = [match[1] for text in first_lines if (match := _WHOLE_NUMBER.fullmatch(text))]
        if len(ids) == len(numbers) and max(numbers) > MAX_LABEL:
            log.info("%s: the labels are too large for class numbers, so they are names.", path)
            return _number_names(ids)  # As text, since a float holds only 15 digits.
        if len({text.lstrip("0") for text in ids}) < len(set(ids)):
            log.warning(
                "%s has labels that differ only in leading zeros, and count as one person. If "
                "they are not, put a letter before every label.",
                path,
            )
        places = (f"{path}, line {line}" for line in first_lines.values())
        return np.array(list(map(checked_label, numbers, places)), np.int32), {}
    if len(numbers) > len(first_lines) / 2:
        word = next(text for text in first_lines if parse_number(text) is None)
        raise UserError(
            f"{path}, line {first_lines[word]}: the label {word!r} is not a number, as most of "
            "the others are. Correct it, or remove the line."
        )
    if numbers:
        log.warning("%s mixes numbers and names as labels. All are taken as names.", path)
    return _number_names(list(map(table.spelling, first_lines)))


def _number_names(spelt: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    labels = {name: label for label, name in enumerate(natural_order(set(spelt)))}
    return np.array([labels[name] for name in spelt], np.int32), dict(enumerate(labels))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Files in natural order. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if real in above:
        return
    for name in natural_order(path.name for path in folder.iterdir()):
        path = folder / name
        if is_hidden(name):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real))
        else:
            yield path


def _hashes(text: Callable[[int], str], count: int) -> np.ndarray:
    return np.fromiter(map(hash, map(text, range(count))), np.int64, count)


def _probes(count: int) -> range:
    return range(0, count, count // _PROBES + 1)
