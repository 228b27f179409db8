"""Loose image files as a source: a folder per person, or a list."""

import logging
import os
import unicodedata
from array import array
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.source import Source, pair_sets_in
from oneflow_face.data.formats.image_file import ImageError, read_image_file
from oneflow_face.data.formats.image_folder import PathList, Skipped, natural_order, scan_folder
from oneflow_face.data.formats.labels import checked_label
from oneflow_face.data.formats.lists.image_list import read_entries
from oneflow_face.data.formats.lists.landmark_list import landmark_key, read_landmarks
from oneflow_face.data.formats.lists.table import parse_number
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_NO_LANDMARKS = [float("nan")] * 10
_PROBES = 100


def open_folder(root: Path) -> Source:
    scan, pair_sets = scan_folder(root), pair_sets_in(root)
    if all(scan.paths[row].count("/") > 1 for row in _probes(len(scan.paths))):
        log.warning(
            "The images in %s lie two or more folders deep, like %s, and each top folder counts "
            "as one person. If the top folders are groups of people, give them as the sources.",
            *(root, scan.paths[0]),
        )
    taken = set(map(str, pair_sets))
    return Source(
        root,
        "folders",
        scan.labels,
        _reader(root, scan.paths),
        locate=lambda row: str(root / scan.paths[row]),
        names=dict(enumerate(scan.people)),
        numbered=False,
        paths=scan.paths.__getitem__,
        pair_sets=pair_sets,
        skipped=[entry for entry in scan.skipped if Path(entry.where).as_posix() not in taken],
    )


def open_list(path: Path, root: Path) -> Source:
    paths, lines, spellings, points = PathList(), array("q"), array("i"), array("f")
    first_lines: dict[str, tuple[int, int]] = {}  # label as written -> (its number, first line)
    boxes = 0
    for entry in read_entries(path, root):
        if entry.landmarks:
            points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10) + entry.landmarks)
        paths.append(entry.path)
        lines.append(entry.line)
        spellings.append(first_lines.setdefault(entry.label, (len(first_lines), entry.line))[0])
        boxes += entry.has_only_box
    _check_root(path, root, paths)
    if boxes:
        log.warning("%s: %d images have a box but no landmarks, and are used whole.", path, boxes)
    if points:
        points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10))
    numbers, names = _number_labels(path, {text: line for text, (_, line) in first_lines.items()})
    source = Source(
        path,
        "list",
        numbers[np.asarray(spellings)],
        _reader(root, paths),
        locate=lambda row: f"{path}, line {lines[row]}: {paths[row]}",
        names=names,
        numbered=names is None,
        landmarks=np.asarray(points).reshape(-1, 5, 2) if points else None,
        paths=paths.__getitem__,
    )
    return _without_repeats(source, paths)


def with_landmarks(source: Source, path: Path) -> Source:
    """Add the landmarks that a separate file gives for the source's images."""
    if (path_of := source.paths) is None:
        raise UserError(
            f"--landmarks names images by path, and {source.path} is {source.kind}, which has "
            "no paths. Use it with folders or a list."
        )
    # Hashes stand in for the keys, so that there is no Python object for each image.
    keys, points = array("q"), array("f")
    for key, numbers in read_landmarks(path):
        keys.append(hash(key))
        points.extend(numbers)
    wanted = _hashes(lambda row: landmark_key(path_of(row)), len(source))
    order = np.argsort(keys, kind="stable")
    found = np.isin(wanted, keys)
    if not found.any():
        raise UserError(
            f"{path} has landmarks for none of the images in {source.path}. "
            f"Its paths must be written like {path_of(0)}."
        )
    landmarks = np.full((len(source), 5, 2), np.nan, np.float32)
    if source.landmarks is not None:
        landmarks[:] = source.landmarks
    rows = order[np.searchsorted(keys, wanted[found], sorter=order)]
    landmarks[found] = np.asarray(points).reshape(-1, 5, 2)[rows]
    if repeats := int(np.count_nonzero(np.diff(np.asarray(keys)[order]) == 0)):
        log.warning("%s repeats an image on %d lines. Its first line is used.", path, repeats)
    if missing := int(np.isnan(landmarks[:, 0, 0]).sum()):
        log.warning("%s has no landmarks for %d images, which are used whole.", path, missing)
    return replace(source, landmarks=landmarks)


def _number_labels(
    path: Path, first_lines: dict[str, int]
) -> tuple[np.ndarray, dict[int, str] | None]:
    """Labels that are all numbers stand for themselves. Otherwise all of them are names."""
    numbers = [number for text in first_lines if (number := parse_number(text)) is not None]
    if len(numbers) == len(first_lines):
        places = (f"{path}, line {line}" for line in first_lines.values())
        return np.array(list(map(checked_label, numbers, places)), np.int32), None
    if len(numbers) > len(first_lines) / 2:
        word = next(text for text in first_lines if parse_number(text) is None)
        raise UserError(
            f"{path}, line {first_lines[word]}: the label {word!r} is not a number, as most of "
            "the others are. Correct it, or remove the line."
        )
    if numbers:
        log.warning("%s mixes numbers and names as labels. All are taken as names.", path)
    spelt = [" ".join(unicodedata.normalize("NFC", text).split()) for text in first_lines]
    labels = {name: label for label, name in enumerate(natural_order(set(spelt)))}
    return np.array([labels[name] for name in spelt], np.int32), dict(enumerate(labels))


def _without_repeats(source: Source, paths: PathList) -> Source:
    """Keep the first mention of each face, so that none can land in two splits."""
    hashes = _hashes(paths.__getitem__, len(paths))
    values, counts = np.unique(hashes, return_counts=True)
    firsts: dict[tuple[str, bytes], int] = {}
    keep, skipped = np.ones(len(paths), bool), []
    for row in np.flatnonzero(np.isin(hashes, values[counts > 1])).tolist():
        # One photo may show several people, told apart by their landmarks.
        face = b"" if source.landmarks is None else source.landmarks[row].tobytes()
        first = firsts.setdefault((paths[row], face), row)
        if source.labels[first] != source.labels[row]:
            raise UserError(
                f"{source.locate(row)} was listed with another label before "
                f"({source.locate(first)}). Remove one of the two lines."
            )
        if first != row:
            keep[row] = False
            skipped.append(Skipped(source.locate(row), "listed before"))
    if not skipped:
        return source
    kept = np.flatnonzero(keep)
    return replace(
        source,
        labels=source.labels[kept],
        read=lambda rows: source.read(kept[rows]),
        locate=lambda row: source.locate(kept[row]),
        landmarks=None if source.landmarks is None else source.landmarks[kept],
        paths=lambda row: paths[kept[row]],
        skipped=skipped,
    )


def _hashes(text: Callable[[int], str], count: int) -> np.ndarray:
    return np.fromiter(map(hash, map(text, range(count))), np.int64, count)


def _probes(count: int) -> range:
    return range(0, count, count // _PROBES + 1)


def _check_root(path: Path, root: Path, paths: PathList) -> None:
    if not len(paths):
        raise UserError(f"{path} lists no images. Each line needs an image's path and a label.")
    for row in _probes(len(paths)):
        try:
            _read_file(root, paths[row])
            return
        except ImageError as error:
            problem = f"{root / paths[row]}: {error}"
    raise UserError(
        f"The images that {path} lists cannot be read ({problem}). "
        "Give the folder that its paths start from with --root."
    )


def _reader(root: Path, paths: PathList) -> Callable[[np.ndarray], list[bytes]]:
    return lambda rows: [_read_file(root, paths[row]) for row in rows.tolist()]


def _read_file(root: Path, relative: str) -> bytes:
    if not relative.isascii():
        # macOS and other systems spell the same accented name in different ways.
        nfc, nfd = unicodedata.normalize("NFC", relative), unicodedata.normalize("NFD", relative)
        present = (name for name in (relative, nfc, nfd) if os.path.lexists(root / name))
        relative = next(present, relative)
    return read_image_file(root / relative)
