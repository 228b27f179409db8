"""The columns that hold a face's five landmarks, and the file that `--landmarks` names."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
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

COORDINATES = 10
ADVICE = (
    "Give the eyes, the nose and the mouth's corners in pixels, the picture's left first, under "
    "a header that names their columns x1, y1, ... x5, y5."
)

_MAX_MISFIT = 16
_ODD_SHARE = 0.05
"""Detectors fail on a few faces of any large set. More than this is a fault of the file."""
_HEADER_ROWS = 2
"""CelebA starts with a count and then a header."""
_FACES_AT_ONCE = 1 << 16
_NUMBERED = re.compile(r"(?:p|pt|point|lm|lmk|kp|landmark)?(?:([xy])(\d)|(\d)([xy]))")


def check_faces(landmarks: np.ndarray, path: Path) -> frozenset[int]:
    """Return the rows of `landmarks` (rows, 5, 2) that are not faces. Refuse more than a few."""
    given, odd = np.flatnonzero(~np.isnan(landmarks[:, 0, 0])), list[int]()
    for start in range(0, len(given), _FACES_AT_ONCE):
        rows = given[start : start + _FACES_AT_ONCE]
        odd += rows[~_are_faces(landmarks[rows])].tolist()
    if len(odd) > max(_ODD_SHARE * len(given), min(1, len(given) / 2)):
        raise UserError(
            f"{path}: the landmarks of {len(odd):,} of {len(given):,} images do not form a face. "
            f"{ADVICE} Remove the rows of faces that were not found."
        )
    return frozenset(odd)


def _are_faces(points: np.ndarray) -> np.ndarray:
    # Fractions of the image's size have a face's shape, but lie within a pixel.
    in_pixels = np.ptp(points, axis=1).max(axis=1) > 2
    # Two other layouts can pass for a profile: x1 ... x5 y1 ... y5, and a score in place of y5.
    own, by_axis = misfit(points), misfit(points.reshape(-1, 2, 5).transpose(0, 2, 1))
    ends_in_score = (points[:, 4, 1] >= 0) & (points[:, 4, 1] <= 1)
    return in_pixels & (own <= _MAX_MISFIT) & ~(by_axis < own / 2) & ~ends_in_score


def read_landmarks(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's `landmark_key` and x1, y1, ... x5, y5.

    Unless a header names those columns, a row is a path, the ten numbers and an optional score.
    """
    table, columns = Table(path), list[int]()
    for count, (line, cells) in enumerate(table.rows):
        where, (words, numbers) = f"{path}, line {line}", split_numbers(cells)
        if columns:
            is_split = table.delimiter == SPACES and min(columns) <= 1
            yield _by_header(_path_rejoined(cells) if is_split else cells, columns, where)
        elif count < _HEADER_ROWS and not numbers:
            columns = point_columns(cells)
        elif len(numbers) in (COORDINATES, COORDINATES + 1):
            yield landmark_key(" ".join(words)), numbers[:COORDINATES]
        else:
            raise UserError(f"{where} ends in {len(numbers)} numbers, not in ten. {ADVICE}")


def split_numbers(cells: list[str]) -> tuple[list[str], list[float]]:
    """Split a row into its first cells, of which there is at least one, and its last numbers."""
    numbers: list[float] = []
    for cell in reversed(cells[1:]):
        if (number := parse_number(cell)) is None:
            break
        numbers.append(number)
    return cells[: len(cells) - len(numbers)], numbers[::-1]


def _path_rejoined(words: list[str]) -> list[str]:
    """Join the words of a leading path, which ends at its suffix or before the first number."""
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
    """Return the columns of x1, y1, ... x5, y5, or none unless the header names exactly those."""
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
    """Return a path without its suffix, since VGGFace2's landmark files leave that out."""
    # macOS stores accents apart from their letters, and other systems do not.
    image = unicodedata.normalize("NFC", tidy_path(image))
    return image.rpartition(".")[0] if is_image_name(image) else image
