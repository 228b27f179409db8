"""Which columns of a table hold the five landmarks, and files that hold nothing else."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.table import (
    SPACES,
    Table,
    parse_number,
    plain_heading,
    tidy_path,
)
from oneflow_face.data.images.align import misfit
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

COORDINATES = 10
MAX_NUMBERS = 20
"""With a label, a box and a score. Among more, some ten might look like a face by chance."""
ADVICE = (
    "Give the eyes, the nose and the mouth's corners in pixels, the picture's left first, under "
    "a header that names their columns x1, y1, ... x5, y5."
)

# Bounds on `misfit`: of any face, and of one that is proof of an unusual layout.
_ANY_FACE, _CLEAR_FACE = 16, 10
_ODD_SHARE = 0.05
"""Detectors fail on a few faces of any large set. More than this is a fault of the file."""
_SAMPLED_ROWS = 1000
_FACES_AT_ONCE = 1 << 16
_POINT_BY_POINT = np.arange(COORDINATES).reshape(5, 2)
_AXIS_BY_AXIS = np.arange(COORDINATES).reshape(2, 5).T
_NUMBERED = re.compile(r"(?:p|pt|point|lm|lmk|kp|landmark)?(?:([xy])(\d)|(\d)([xy]))")


def fitting_columns(path: Path, rows: list[list[float]], usual: int) -> list[int]:
    """Find where x1, y1, ... x5, y5 stand in rows of numbers, or none if no ten form a face.

    `usual` is where they would start in the usual layout, which need not fit as closely.
    """
    numbers = np.array(rows[:_SAMPLED_ROWS])

    def typical(columns: np.ndarray) -> float:
        misfits = misfit(numbers[:, columns])
        misfits = misfits[np.isfinite(misfits)]
        return float(np.median(misfits)) if len(misfits) else np.inf

    starts = range(numbers.shape[1] - COORDINATES + 1)
    layouts = [start + order for start in starts for order in (_POINT_BY_POINT, _AXIS_BY_AXIS)]
    best = min(layouts, key=typical)
    # A mirrored fit may mean y before x, or right before left. Nothing tells which.
    mirrored = min(typical(layout[:, ::-1]) for layout in layouts)
    bound = _ANY_FACE if np.array_equal(best, usual + _POINT_BY_POINT) else _CLEAR_FACE
    if typical(best) > min(bound, mirrored + 2):
        return []
    order = "x1 ... x5 y1 ... y5" if best[0, 1] - best[0, 0] == 5 else "x1 y1 ... x5 y5"
    log.info("%s: reading %s from number %d of a row on.", path, order, best[0, 0] + 1)
    return best.ravel().tolist()


def check_faces(landmarks: np.ndarray, path: Path) -> None:
    """Refuse landmarks (rows, 5, 2) of which more than a few are not faces."""
    faces = odd = 0
    for start in range(0, len(landmarks), _FACES_AT_ONCE):
        some = landmarks[start : start + _FACES_AT_ONCE]
        some = some[~np.isnan(some[:, 0, 0])]
        faces += len(some)
        # Fractions of the image's size have a face's shape, but lie within a pixel.
        in_pixels = np.ptp(some, axis=1).max(axis=1) > 2
        odd += int(np.count_nonzero(~(in_pixels & (misfit(some) <= _ANY_FACE))))
    problem = f"{path}: the landmarks of {odd:,} of {faces:,} images do not form a face."
    if odd > max(_ODD_SHARE * faces, min(1, faces / 2)):
        raise UserError(f"{problem} {ADVICE} Remove the rows of faces that were not found.")
    if odd:
        log.warning("%s Their crops may be of no use.", problem)


def read_landmarks(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's `landmark_key` and x1, y1, ... x5, y5."""
    table = Table(path)
    first = list(islice(table.rows, 2))  # CelebA starts with a count and then a header.
    for at, (_, header) in enumerate(first):
        if columns := point_columns(header):
            for line, cells in chain(first[at + 1 :], table.rows):
                if table.delimiter == SPACES and min(columns) <= 1:
                    cells = _path_rejoined(cells)
                yield _by_header(cells, columns, f"{path}, line {line}")
            return
    first = [(line, cells) for line, cells in first if split_numbers(cells)[1]]
    yield from _by_fit(
        path, ((at, *split_numbers(cells)) for at, cells in chain(first, table.rows))
    )


def split_numbers(cells: list[str]) -> tuple[list[str], list[float]]:
    """A row's first cells, at least one, and the numbers that end it."""
    numbers: list[float] = []
    while len(numbers) < len(cells) - 1:
        if (number := parse_number(cells[-1 - len(numbers)])) is None:
            break
        numbers.append(number)
    return cells[: len(cells) - len(numbers)], numbers[::-1]


def _by_fit(
    path: Path, rows: Iterator[tuple[int, list[str], list[float]]]
) -> Iterator[tuple[str, list[float]]]:
    sample = list(islice(rows, _SAMPLED_ROWS))
    if not sample:
        return
    width = Counter(len(numbers) for _, _, numbers in sample).most_common(1)[0][0]
    columns = []
    if COORDINATES <= width <= MAX_NUMBERS:
        columns = fitting_columns(path, [row for _, _, row in sample if len(row) == width], usual=0)
    if not columns:
        raise UserError(f"{path}: found no five landmarks in its rows of {width} numbers. {ADVICE}")
    # A score may follow the landmarks of some rows only.
    widths = (width,) if columns[0] else (width, COORDINATES, COORDINATES + 1)
    for line, words, numbers in chain(sample, rows):
        if len(numbers) not in widths:
            raise UserError(
                f"{path}, line {line}: found {len(numbers)} numbers at its end, where other lines "
                f"have {width}. Correct it, or remove the line."
            )
        end = max((at + 1 for at, word in enumerate(words) if is_image_name(word)), default=None)
        yield landmark_key(" ".join(words[:end])), [numbers[column] for column in columns]


def _path_rejoined(words: list[str]) -> list[str]:
    """A leading path with spaces ends at its suffix, or else before the first number."""
    if parse_number(words[0]) is not None:
        return words
    ends = chain(
        (at + 1 for at, word in enumerate(words) if is_image_name(word)),
        (at for at, word in enumerate(words) if parse_number(word) is not None),
    )
    end = next(ends, 1)
    return [" ".join(words[:end]), *words[end:]]


def _by_header(cells: list[str], columns: list[int], where: str) -> tuple[str, list[float]]:
    if min(columns) == 0 and len(cells) > COORDINATES and parse_number(cells[0]) is None:
        columns = [column + 1 for column in columns]  # The path has no heading.
    points = points_in(cells, columns, where)
    rest = [cell for at, cell in enumerate(cells) if at not in columns] or [""]
    return landmark_key(next(filter(is_image_name, rest), rest[0])), points


def point_columns(header: list[str]) -> list[int]:
    """The columns of x1, y1, ... x5, y5, if the header names exactly those; else none."""
    found = []
    for column, cell in enumerate(header):
        if match := _NUMBERED.fullmatch(plain_heading(cell)):
            found.append((match[2] or match[3], match[1] or match[4], column))
    found.sort()
    distinct = len({number for number, _, _ in found}) == COORDINATES // 2
    is_whole = distinct and [axis for _, axis, _ in found] == ["x", "y"] * (COORDINATES // 2)
    return [column for _, _, column in found] if is_whole else []


def points_in(cells: list[str], columns: list[int], where: str) -> list[float]:
    points = []
    for column in columns:
        cell = cells[column] if column < len(cells) else ""
        if (number := parse_number(cell)) is None:
            raise UserError(
                f"{where}: found {cell[:50]!r} in a landmark's column. Give a number, "
                "or remove the line."
            )
        points.append(number)
    return points


def landmark_key(image: str) -> str:
    """A relative path without its suffix, which VGGFace2's landmark files leave out."""
    # macOS stores accents apart from their letters, and other systems do not.
    image = unicodedata.normalize("NFC", tidy_path(image))
    return image.rpartition(".")[0] if is_image_name(image) else image
