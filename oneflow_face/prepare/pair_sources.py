"""Pairs of encoded images, from a list of pairs or from images that are labelled by person."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from oneflow_face.data.datasets.detect import open_source
from oneflow_face.data.datasets.pairing import draw_pairs
from oneflow_face.data.formats.image_file import read_image_file
from oneflow_face.data.formats.lists.pair_list import read_pair_list
from oneflow_face.data.images.decode import ImageError, decode, image_shape
from oneflow_face.data.images.normalise import normalise
from oneflow_face.errors import UserError
from oneflow_face.system.progress import progress

log = logging.getLogger(__name__)

_CANDIDATES = 50_000
"""Of a larger source, about this many images are checked and drawn from."""
_THREADS = 4

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Gathered:
    images: Sequence[bytes]
    same: np.ndarray
    resized: int = 0
    """Distinct images that had another size."""
    skipped: Sequence[str] = ()
    """What was left out of the draw, and why."""


@dataclass(frozen=True)
class _Images:
    read: Callable[[int], bytes]
    locate: Callable[[int], str]


def listed_pairs(path: Path, root: Path, size: int) -> Gathered:
    pairs = read_pair_list(path, root)
    files = [file for pair in pairs for file in (pair.first, pair.second)]
    images = _Images(
        lambda index: read_image_file(files[index]),
        lambda index: f"{path}, line {pairs[index // 2].line}: {files[index]}",
    )
    first_use: dict[Path, int] = {}
    indices = [first_use.setdefault(file, index) for index, file in enumerate(files)]
    encoded, resized = _normalised(images, indices, size)
    return Gathered(encoded, np.array([pair.same for pair in pairs]), resized)


def drawn_pairs(path: Path, count: int | None, folds: int, seed: int, size: int) -> Gathered:
    """Draw from a folder for each person, labelled parts or RecordIO."""
    source = open_source(path)
    labels, images = source.labels, _Images(source.image, source.locate)
    skipped = [f"{where}: {reason}" for where, reason in source.skipped]
    usable, broken = _readable(
        images, _candidates(labels, max(_CANDIDATES, 4 * (count or 0)), seed)
    )
    for line in [*skipped, *broken]:
        log.warning("left out %s", line)
    first, second, same = draw_pairs(labels[usable], count, folds, seed)
    indices = usable[np.stack([first, second], axis=1).ravel()]
    encoded, resized = _normalised(images, indices.tolist(), size)
    return Gathered(encoded, same, resized, [*skipped, *broken])


def _candidates(labels: np.ndarray, most: int, seed: int) -> list[int]:
    """All images, or else those of random people, none of whom has over a hundredth of `most`."""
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


def _readable(images: _Images, indices: list[int]) -> tuple[np.ndarray, list[str]]:
    def problem(index: int) -> str | None:
        try:
            decode(images.read(index))
        except ImageError as error:
            return f"{images.locate(index)}: {error}"
        return None

    problems = _for_each("Checking images", problem, indices)
    usable = [index for index in indices if not problems[index]]
    return np.array(usable, np.int64), list(filter(None, problems.values()))


def _normalised(images: _Images, indices: list[int], size: int) -> tuple[list[bytes], int]:
    def load(index: int) -> tuple[bytes, bool]:
        try:
            encoded = images.read(index)
            return normalise(encoded, size), image_shape(encoded) != (size, size)
        except ImageError as error:
            raise UserError(f"{images.locate(index)}: {error}. Replace that image.") from error

    loaded = _for_each("Reading images", load, indices)
    return [loaded[index][0] for index in indices], sum(resized for _, resized in loaded.values())


def _for_each(
    title: str, work: Callable[[int], _Result], indices: Iterable[int]
) -> dict[int, _Result]:
    distinct = list(dict.fromkeys(indices))
    results = {}
    with ThreadPoolExecutor(_THREADS) as pool, progress(title, len(distinct)) as advance:
        for index, result in zip(distinct, pool.map(work, distinct), strict=True):
            results[index] = result
            advance(1)
    return results
