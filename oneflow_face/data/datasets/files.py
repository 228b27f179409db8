"""Loose image files: a folder per person, or images with no labels."""

import os
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Reader, sample_rows
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, UndecidedError
from oneflow_face.data.datasets.people import check_depth, number_people
from oneflow_face.data.formats.image_folder import (
    IMAGE_SUFFIXES,
    FolderScan,
    PathList,
    Skipped,
    is_hidden,
    is_image_name,
    natural_order,
    scan_folder,
    why_unsupported,
)
from oneflow_face.data.formats.lists.landmarks import check_faces, landmark_key, read_landmarks
from oneflow_face.data.formats.lists.table import find_file
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.data.formats.unsupported import refuse_unsupported
from oneflow_face.data.images.file import ImageError, read_image_file
from oneflow_face.errors import UserError

_PROBES = 200
_SHARD = re.compile(r".*shard[-_ ]?[0-9]+", re.IGNORECASE)
_NUMBERED_SHARD = re.compile(r"(.+[-_])?0[0-9]{3,5}")
_SAMPLE_KEY = re.compile(r".*[0-9]{6}")


class ImageFiles(Reader):
    """Image files as people keep them. They may be broken or of any size, and may need aligning."""

    has_paths = True
    _not_faces: frozenset[int] = frozenset()
    """The rows whose landmarks do not form a face. They count as unreadable."""

    def read_file(self, row: int) -> bytes:
        raise NotImplementedError

    def image(self, row: int) -> bytes:
        if row in self._not_faces:
            raise ImageError("its landmarks do not form a face")
        return self.read_file(row)

    def add_landmarks(self, path: Path) -> None:
        """Take the landmarks that a separate file gives for these images."""
        # Hashes stand in for the keys, so that there is no Python object for each image.
        keys, numbers = array("q"), array("f")
        for key, face in read_landmarks(path):
            keys.append(hash(key))
            numbers.extend(face)
        points = np.asarray(numbers).reshape(-1, 5, 2)
        wanted = hashes_of(lambda row: landmark_key(self.name(row)), len(self))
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
        first, after = (
            np.searchsorted(keys, wanted[found], side, sorter=order) for side in ("left", "right")
        )
        for at in np.flatnonzero(after - first > 1):
            if len(np.unique(points[order[first[at] : after[at]]], axis=0)) > 1:
                raise UserError(
                    f"{path} gives {self.name(np.flatnonzero(found)[at])} several sets of "
                    "landmarks. Keep only the line of the labelled person's face."
                )
        landmarks[found] = points[order[first]]
        self._not_faces = check_faces(landmarks, path)
        self.landmarks = landmarks


class LooseImages(ImageFiles):
    """Images that each have a file of their own, at a path relative to `folder`."""

    folder: Path
    paths: PathList

    def file(self, row: int) -> Path:
        relative = self.paths[row]
        found = None if relative.isascii() else find_file(self.folder, relative)
        return found or self.folder / relative

    def read_file(self, row: int) -> bytes:
        return read_image_file(self.file(row))

    def source_path(self, row: int) -> str:
        return self.paths[row]

    def locate(self, row: int) -> str:
        return str(self.folder / self.paths[row])


class FolderImages(LooseImages):
    kind = "folders"
    numbered = False

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("landmarks", "person_depth", "shared_names", "max_missing")

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        return path if path.is_dir() else None

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        depth = options.person_depth or 1
        scan = scan_folder(path, depth)
        if not scan.people:
            refuse_unsupported(path, (each.where for each in scan.skipped))
            raise UserError(
                f"{path} has no folders with images in them"
                f"{f' at --person-depth {depth}' if depth > 1 else ''}. Put each person's images "
                "in a folder of their own, or give a list of paths and labels. It has no shards "
                "or parts either: give the folder that holds them and, if the parts' prefix is "
                "not `part-`, that prefix (--source-prefix, or part_name_prefix in a config)."
            )
        self.path, self.folder, self.paths = path, path, scan.paths
        self.labels, self.names = label_scan(
            scan,
            path,
            options,
            lambda file: os.path.exists(path / file),  # noqa: PTH110
        )
        taken = {str(file) for each in self.pair_sets for file in (each, paths_file(each))}
        self.skipped = [each for each in scan.skipped if Path(each.where).as_posix() not in taken]


class UnlabelledImages(LooseImages):
    """One image, or all the images at any depth in a folder. Every label is 0."""

    kind = "images"
    numbered = False

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("landmarks",)

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        fits = path.is_dir() or is_image_name(path.name)
        return path if fits and not options.labelled else None

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        self.path, self.paths = path, PathList()
        self.folder = self.root
        skipped = []
        for file in walk_files(path) if path.is_dir() else [path]:
            if is_image_name(file.name):
                self.paths.append(file.relative_to(self.folder).as_posix())
            elif reason := why_unsupported(file.name):
                skipped.append(Skipped(str(file), reason))
        self.skipped = skipped
        if not len(self.paths):
            refuse_unsupported(path, map(str, walk_files(path)))
            raise UserError(
                f"{path} holds no parts and no {', '.join(sorted(IMAGE_SUFFIXES))} files. "
                "Give a folder of images, or the folder that `oneflow-face convert` wrote."
            )
        self.labels = np.zeros(len(self.paths), np.int32)


def label_scan(
    scan: FolderScan, root: Path, options: SourceOptions, exists: Callable[[str], bool]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each image's label and each label's name, or refuse folders that may not be people.

    `exists` tells whether there is a file at a path below `root`.
    """
    sample = [scan.paths[row] for row in sample_rows(len(scan.paths), _PROBES)]
    if options.person_depth is None:
        _check_not_shards(root, sample, exists)
    check_depth(sample, root, options)
    _check_complete(root, scan, options)
    people, names = number_people(scan.people, root, options)
    return np.repeat(people, scan.counts), names


def _check_not_shards(root: Path, sample: list[str], exists: Callable[[str], bool]) -> None:
    """Refuse WebDataset shards, which keep an image's label in a file of the same name."""

    def is_in_shard(path: str) -> bool:
        folder, (stem, *_) = path.split("/")[0], Path(path).name.split(".")
        numbered = _NUMBERED_SHARD.fullmatch(folder) and _SAMPLE_KEY.fullmatch(stem)
        suffixes = (".cls", ".json", ".txt") if numbered else (".cls",)
        beside = (str(Path(path).with_name(stem + suffix)) for suffix in suffixes)
        return bool(_SHARD.fullmatch(folder)) or any(map(exists, beside))

    in_shards = list(filter(is_in_shard, sample))
    if 2 * len(in_shards) > len(sample):
        raise UndecidedError(
            f"{root} looks like unpacked WebDataset shards, as in {in_shards[0]}, and a shard is "
            "not a person. Give the shards themselves, or a list of the images' paths and labels. "
            "If its folders are people after all, say which with --person-depth."
        )


def _check_complete(root: Path, scan: FolderScan, options: SourceOptions) -> None:
    if lost := scan.unreachable:
        problem = (
            f"{len(lost):,} folders or links in {root} cannot be read, such as {lost[0].where} "
            f"({lost[0].reason}). Restore them, or check their permissions."
        )
        check_missing(len(lost), len(lost) + len(scan.people), options, problem, spare=1)
    if outside := scan.loose_images:
        problem = (
            f"{outside:,} images in {root} are in nobody's folder, and {len(scan.paths):,} "
            "are in someone's. Move them there, or check --person-depth."
        )
        check_missing(outside, outside + len(scan.paths), options, problem, spare=1)


def walk_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a folder's files in natural order. Follow links, unless they lead back up."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    for name in natural_order(path.name for path in folder.iterdir()):
        path = folder / name
        if is_hidden(name):
            continue
        if path.is_dir():
            yield from walk_files(path, (*above, real))
        else:
            yield path


def hashes_of(text: Callable[[int], str], count: int) -> np.ndarray:
    return np.fromiter(map(hash, map(text, range(count))), np.int64, count)
