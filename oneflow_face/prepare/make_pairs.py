"""Make a pair set, or rewrite one in the other format."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.images import EncodedImages, Images, map_images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_faceless, check_readable, report_skipped
from oneflow_face.data.datasets.open import check_options, find_source, is_dataset
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.pairing import check_kinds, deal_folds, draw_pairs, is_balanced
from oneflow_face.data.datasets.pairs import ListedImages, find_listed, first_mentions
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.data.formats.containers.series import is_present
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set, write_bin, write_records
from oneflow_face.data.formats.source_paths import is_paths_file, paths_file, write_paths
from oneflow_face.data.images.decode import decode, image_shape
from oneflow_face.data.images.normalise import encode, normalise
from oneflow_face.errors import UserError
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.evaluation.protocols.ten_fold import PAIR_LIST
from oneflow_face.inference.detector import (
    DetectedImages,
    detection_counts,
    open_detector,
    with_detector,
)
from oneflow_face.system.destination import PathLike, check_destination, local_path

log = logging.getLogger(__name__)

_CANDIDATES = 50_000
"""About this many images of a larger source are checked, and pairs are drawn from them."""


@dataclass(frozen=True)
class PairsReport:
    pairs: int
    matching: int
    resized: int
    reordered: bool
    skipped: list[str]
    detection: dict[str, int] = field(default_factory=dict)
    """With a detector, how many photos had `no_face` or `several_faces`."""


def make_pairs(
    source: Path,
    destination: Path,
    *,
    reading: SourceOptions = DEFAULT_OPTIONS,
    count: int | None = None,
    folds: int = 10,
    seed: int = 0,
    image_size: int | None = None,
    balance: bool | None = None,
    overwrite: bool = False,
    detector: str | Path | None = None,
) -> PairsReport:
    """Write a `.bin`, or validation records if `destination` is the name of a folder.

    `balance` deals uneven folds again. If it is None, a list is dealt and a pair set keeps its
    order. A text file is a list of pairs, unless `reading.label_column` makes it one of labelled
    images. With a `detector` the faces are aligned, and a pair is left out if one of its photos
    shows no face.
    """
    source = local_source(source, reading)
    if not is_present(source):
        raise UserError(f"{source} does not exist. Give a folder of people, a list or a .bin.")
    inputs = [source, reading.root, reading.landmarks, detector]
    destination = _check_destination(destination, inputs, overwrite)
    size, resized, skipped = image_size or 112, 0, list[Skipped]()
    finder = None if detector is None else open_detector(detector)
    for_detector = ["max_missing"] if finder else []
    protocol = protocol_of(source, reading=reading)
    if protocol.read_pairs and protocol is not PAIR_LIST:
        check_options([], reading, also_used=for_detector)
        unused = {"--count": count, "--whole-images": reading.whole_images}
        _refuse_unused("a pair set", unused | {"--image-size": not finder and image_size})
        pair_set = read_pair_set(source)
        encoded, same = pair_set.images, pair_set.same
        stored = EncodedImages(source, encoded)
        stored.packed, stored.lengths = source.absolute(), np.array(list(map(len, encoded)))
        dataset, rows = with_detector(stored, finder), np.arange(len(encoded))
        if finder:
            encoded, resized = _normalised(dataset, first_mentions(encoded), size, reading, skipped)
    elif is_dataset(source) or reading.label_column:
        _refuse_unused("a dataset", {"--keep-order": balance is False})
        found = find_source(source, reading)
        check_options([found], reading, also_used=["max_missing"])
        dataset = with_detector(found.open(), finder)
        if not finder:
            check_cropped(dataset, size, reading)
        candidates = _candidates(dataset.labels, max(_CANDIDATES, 4 * (count or 0)), seed)
        usable, skipped = _usable_rows(dataset, candidates, size, reading)
        first, second, same = draw_pairs(dataset.labels[usable], count, folds, seed)
        rows = usable[np.column_stack([first, second]).ravel()]
        encoded, resized = _normalised(dataset, rows.tolist(), size, reading, skipped)
    else:
        _refuse_unused("a list of pairs", {"--count": count})
        check_options([], reading, also_used=["root", *for_detector])
        listed = _ListedPairs(source, local_source(reading.root) if reading.root else None)
        dataset, rows = with_detector(listed, finder), np.arange(len(listed.files))
        if not finder:
            check_cropped(listed, size, reading)
        encoded, resized = _normalised(
            dataset, first_mentions(listed.files), size, reading, skipped
        )
        same, balance = listed.same, balance is not False
    report_skipped(skipped, "--json lists them all")
    if skipped and not all(encoded):
        whole = [pair for pair in range(len(same)) if encoded[2 * pair] and encoded[2 * pair + 1]]
        log.warning(f"{len(same) - len(whole):,} of {len(same):,} pairs go with those photos.")
        encoded, rows, same = _select_pairs(encoded, rows, same, np.array(whole, int))
    check_kinds(same, folds, str(source))
    warn_of_scaling(resized, size)
    if twins := sum(encoded[2 * pair] == encoded[2 * pair + 1] for pair in range(len(same))):
        log.warning(
            f"{twins:,} pairs of {source} hold the same image twice, which tests nothing. "
            "They are kept as given; remove them unless they belong to a standard set."
        )
    if reordered := bool(balance) and not is_balanced(same, folds):
        encoded, rows, same = _select_pairs(encoded, rows, same, deal_folds(same, folds, seed))
    _write(destination, encoded, same, list(map(dataset.source_path, rows.tolist())))
    detection = detection_counts(dataset)
    reasons = [f"{where}: {reason}" for where, reason in skipped]
    return PairsReport(len(same), int(same.sum()), resized, reordered, reasons, detection)


def _select_pairs(
    encoded: Sequence[bytes], rows: np.ndarray, same: np.ndarray, pairs: np.ndarray
) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    places = [2 * pair + side for pair in pairs for side in (0, 1)]
    return [encoded[place] for place in places], rows[places], same[pairs]


def _write(destination: Path, encoded: Sequence[bytes], same: np.ndarray, paths: list[str]) -> None:
    write = write_bin if destination.suffix.lower() == ".bin" else write_records
    write(destination, encoded, same)
    if any(paths):
        write_paths(destination.absolute(), paths, [len(each) for each in encoded])
    else:
        # A replaced set may have had one.
        paths_file(destination.absolute()).unlink(missing_ok=True)


class _ListedPairs(ListedImages):
    """Pair k is rows 2k and 2k + 1."""

    def __init__(self, path: Path, root: Path | None) -> None:
        root, self._pairs = find_listed(path, root)
        files = [file for pair in self._pairs for file in (pair.first, pair.second)]
        super().__init__(path, root, files)
        self.same = np.array([pair.same for pair in self._pairs])

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._pairs[row // 2].line}: {self.files[row]}"


def _prepared(images: Images, row: int, encoded: bytes, size: int) -> bytes:
    if not isinstance(images, DetectedImages):
        return normalise(encoded, size, images.landmarks_of(row))
    face = np.empty((size, size, 3), np.uint8)
    images.load(row, face)
    return encode(face)


def _usable_rows(
    images: Images, rows: list[int], size: int, options: SourceOptions
) -> tuple[np.ndarray, list[Skipped]]:
    """Return the `rows` that can be decoded and repeat no other, and the images left out."""

    def digest(row: int, encoded: bytes) -> bytes:
        # The pixels are hashed and not the file, since copies may differ in their metadata.
        return hashlib.sha256(decode(_prepared(images, row, encoded, size)).tobytes()).digest()

    left_out, unreadable = list(images.skipped), []
    firsts: dict[bytes, int] = {}
    for row, result in zip(rows, map_images(images, rows, digest, "Checking images"), strict=True):
        if isinstance(result, Skipped):
            left_out.append(result)
            if not (isinstance(images, DetectedImages) and row in images.no_face):
                unreadable.append(result)
        elif (first := firsts.setdefault(result, row)) != row:
            left_out.append(Skipped(images.locate(row), f"a copy of {images.locate(first)}"))
    check_readable(unreadable, len(rows), images.path, options)
    if isinstance(images, DetectedImages):
        check_faceless(len(images.no_face), len(rows), images.path, options)
    return np.fromiter(firsts.values(), np.int64), left_out


def _candidates(labels: np.ndarray, most: int, seed: int) -> list[int]:
    """Choose about `most` rows to draw pairs from, or all rows of a small source.

    They belong to random people, none of whom gives over a hundredth of them.
    """
    if len(labels) <= most:
        return list(range(len(labels)))
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    chosen: list[int] = []
    for person in np.random.default_rng(seed).permutation(len(starts)):
        chosen += order[starts[person] :][: min(sizes[person], most // 100)].tolist()
        if len(chosen) >= most:
            break
    return sorted(chosen)


def _normalised(
    images: Images, rows: list[int], size: int, options: SourceOptions, skipped: list[Skipped]
) -> tuple[Sequence[bytes], int]:
    """Return the images at `size`, and how many distinct ones were scaled whole.

    A photo with no face gives empty bytes, and is added to `skipped`.
    """
    faceless = images.no_face if isinstance(images, DetectedImages) else None

    def work(row: int, encoded: bytes) -> tuple[bytes, bool]:
        whole = faceless is None and images.landmarks_of(row) is None
        return _prepared(images, row, encoded, size), whole and image_shape(encoded) != (size, size)

    distinct, loaded, resized = list(dict.fromkeys(rows)), {}, 0
    results = map_images(images, distinct, work, "Reading images")
    for row, result in zip(distinct, results, strict=True):
        if not isinstance(result, Skipped):
            loaded[row] = result[0]
            resized += result[1]
        elif faceless and row in faceless:
            loaded[row] = b""
            skipped.append(result)
        else:
            raise UserError(f"{result.where}: {result.reason}. Replace that image.")
    lost = sum(not image for image in loaded.values())
    check_faceless(lost, len(distinct), images.path, options)
    return [loaded[row] for row in rows], resized


def _check_destination(given: Path, inputs: Sequence[PathLike | None], overwrite: bool) -> Path:
    path = local_path(given)
    is_folder, inside = path.suffix.lower() != ".bin", [each.name for each in path.glob("[!.]*")]
    if inside and not (inside == ["part-0"] and is_pair_set(path)):
        raise UserError(f"{path} holds something other than a pair set. Choose a new name.")
    is_empty = path.is_dir() and not inside
    check_destination(path, inputs=inputs, overwrite=overwrite or is_empty, folder=is_folder)
    if (paths := paths_file(path.absolute())).exists() and not is_paths_file(paths):
        raise UserError(
            f"{paths} is in the way of the images' paths. Move it, or choose a new name."
        )
    return path


def _refuse_unused(kind: str, options: Mapping[str, object]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise UserError(f"{given[0]} has no effect when the source is {kind}. Leave it out.")
