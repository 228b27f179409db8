"""Lists of images with their labels, their five landmarks, or both.

Path and label come in either order, or as in im2rec's `.lst` and face2rec2's.
"""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.table import SPACES, parse_number, read_table, tidy_path
from oneflow_face.errors import UserError

# In order of preference, where a header has several.
_LABEL_HEADINGS = (
    *("label", "class", "classid", "identity", "identityid", "personid", "person"),
    *("subjectid", "subject", "name", "id"),
)
_BOX = 4
_COORDINATES = 10
_HEADER_ROWS = 5
_FILE_LIKE = re.compile(r"\w[/\\]\w|\.[A-Za-z]\w{1,3}$")
_NUMBERED = re.compile(r"(?:p|pt|point|lm|lmk|kp|landmark)?(?:([xy])(\d)|(\d)([xy]))")


class Entry(NamedTuple):
    line: int
    path: str
    label: str
    landmarks: list[float] | None = None
    """x1, y1, ... x5, y5"""
    has_only_box: bool = False


def read_entries(path: Path, root: Path) -> Iterator[Entry]:
    """Yield the images of a list, whose paths start from `root`.

    In a list of paths alone, each image's folder is its label.
    """
    delimiter, rows = read_table(path)
    label_column, leading, bare = None, 0, None
    points: list[int] = []
    for row, (line, cells) in enumerate(rows):
        at = next((column for column, cell in enumerate(cells) if is_image_name(cell)), None)
        if at is None and bare is None and row < _HEADER_ROWS and _is_header(cells):
            label_column = _label_column(cells) if len(cells) > 1 else label_column
            points = _point_columns(cells) or points
            continue
        if at is None:
            raise UserError(
                f"{path}, line {line}: no image file in {' '.join(cells)[:200]!r}. Each line needs "
                "the path of a JPEG, PNG, PGM, BMP or WebP file, and a label."
            )
        if delimiter == SPACES:
            cells, at = _rejoined(cells, at, root, leading)
            leading = at
        if bare is None:
            bare = len(cells) == 1 and label_column is None
        if bare and len(cells) > 1:
            raise UserError(
                f"{path}, line {line} has a label, but the lines before it have none. Add theirs."
            )
        if bare:
            cells.append(posixpath.basename(posixpath.dirname(tidy_path(cells[0]))))
        entry = _entry(path, line, cells, at, label_column)
        if any(cells[column] for column in points if column < len(cells)):
            entry = entry._replace(landmarks=_points_in(cells, points, f"{path}, line {line}"))
        yield entry


def _is_header(cells: list[str]) -> bool:
    """Headings, a title or a count: anything that could not be meant as an image and its label."""
    if any(_FILE_LIKE.search(cell) for cell in cells):
        return False
    numbers = sum(parse_number(cell) is not None for cell in cells)
    return numbers == 0 or len(cells) == 1 or cells == ["0", "1"]  # pandas numbers its columns.


def _heading(cell: str) -> str:
    return re.sub("[ _-]", "", cell.lower())


def _label_column(header: list[str]) -> int | None:
    headings = list(map(_heading, header))
    return next((headings.index(name) for name in _LABEL_HEADINGS if name in headings), None)


def _rejoined(words: list[str], end: int, root: Path, usual_start: int) -> tuple[list[str], int]:
    """Put together a path and a name that have spaces in a space-parted list."""
    start = next((at for at in range(end) if parse_number(words[at]) is None), end)
    if end and not start == end == usual_start:
        # Only the disk can say where such a path begins.
        paths = ((at, tidy_path(" ".join(words[at : end + 1]))) for at in range(end + 1))
        start = next((at for at, path in paths if os.path.exists(root / path)), start)  # noqa: PTH110
    before, after = _as_name(words[:start]), _as_name(words[end + 1 :])
    return [*before, " ".join(words[start : end + 1]), *after], len(before)


def _as_name(words: list[str]) -> list[str]:
    """The words as one cell, unless they are all numbers. Landmarks stay apart."""
    if len(words) < 2 or None not in map(parse_number, words):
        return words
    if len(words) > _COORDINATES and None not in map(parse_number, words[-_COORDINATES:]):
        return [" ".join(words[:-_COORDINATES]), *words[-_COORDINATES:]]
    return [" ".join(words)]


def _entry(path: Path, line: int, cells: list[str], at: int, label_column: int | None) -> Entry:
    image = tidy_path(cells[at])
    if label_column is None or label_column == at:
        # After the path if anything is; else im2rec's first label, or the one cell before it.
        label_column = at + 1 if len(cells) > at + 1 else max(min(at - 1, 1), 0)
    label = cells[label_column] if at != label_column < len(cells) else ""
    if not label:
        raise UserError(f"{path}, line {line}: {image} has no label. Add one, or remove the line.")

    extra = [parse_number(cell) for cell in cells[max(at, label_column) + 1 :]]
    numbers = [number for number in extra if number is not None]
    is_face2rec2 = (at, label_column) == (1, 2) and cells[0] in ("0", "1")
    if is_face2rec2 and len(extra) == len(numbers) in (_BOX, _BOX + _COORDINATES):
        if cells[0] == "1":  # Aligned already.
            return Entry(line, image, label)
        xs, ys = numbers[_BOX : _BOX + 5], numbers[_BOX + 5 :]
        points = [value for point in zip(xs, ys, strict=True) for value in point]
        return Entry(line, image, label, points or None, has_only_box=not points)
    if len(extra) in (_COORDINATES, _COORDINATES + 1) and len(extra) == len(numbers):
        return Entry(line, image, label, numbers[:_COORDINATES])
    return Entry(line, image, label)


def read_landmarks(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's `landmark_key` and x1, y1, ... x5, y5."""
    delimiter, rows = read_table(path)
    columns: list[int] = []
    for row, (line, cells) in enumerate(rows):
        if columns:
            cells = _path_rejoined(cells) if delimiter == SPACES and min(columns) <= 1 else cells
            yield _by_header(cells, columns, f"{path}, line {line}")
            continue
        if row <= 1 and (columns := _point_columns(cells)):
            continue
        numbers: list[float] = []
        while len(cells) > 1 and (number := parse_number(cells[-1])) is not None:
            numbers.insert(0, number)
            cells.pop()
        if len(numbers) in (_COORDINATES, _COORDINATES + 1):  # A score may follow them.
            yield landmark_key(" ".join(cells)), numbers[:_COORDINATES]
        elif numbers or row > 1:  # CelebA starts with a count and then a header.
            raise UserError(
                f"{path}, line {line}: found {len(numbers)} numbers at its end. Each line needs "
                "an image's path, then x1 y1 ... x5 y5; or add a header with those names."
            )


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
    if min(columns) == 0 and len(cells) > _COORDINATES and parse_number(cells[0]) is None:
        columns = [column + 1 for column in columns]  # The path has no heading.
    points = _points_in(cells, columns, where)
    rest = [cell for at, cell in enumerate(cells) if at not in columns] or [""]
    return landmark_key(next(filter(is_image_name, rest), rest[0])), points


def _point_columns(header: list[str]) -> list[int]:
    """The columns of x1, y1, ... x5, y5, if the header names exactly those; else none."""
    found = []
    for column, cell in enumerate(header):
        if match := _NUMBERED.fullmatch(_heading(cell)):
            found.append((match[2] or match[3], match[1] or match[4], column))
    found.sort()
    distinct = len({number for number, _, _ in found}) == _COORDINATES // 2
    is_whole = distinct and [axis for _, axis, _ in found] == ["x", "y"] * (_COORDINATES // 2)
    return [column for _, _, column in found] if is_whole else []


def _points_in(cells: list[str], columns: list[int], where: str) -> list[float]:
    points = []
    for column in columns:
        cell = cells[column] if column < len(cells) else ""
        if (number := parse_number(cell)) is None:
            raise UserError(
                f"{where}: found {cell[:50]!r} where the header has a landmark. Give a number, "
                "or remove the line."
            )
        points.append(number)
    return points


def landmark_key(image: str) -> str:
    """A relative path without its suffix, which VGGFace2's landmark files leave out."""
    # macOS stores accents apart from their letters, and other systems do not.
    image = unicodedata.normalize("NFC", tidy_path(image))
    return image.rpartition(".")[0] if is_image_name(image) else image
