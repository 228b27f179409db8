"""Lists of images: path and label in either order, im2rec's `.lst` and face2rec2's."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.landmark_list import COORDINATES, point_columns, points_in
from oneflow_face.data.formats.lists.table import SPACES, parse_number, read_table, tidy_path
from oneflow_face.errors import UserError

# In order of preference, where a header has several.
_LABEL_HEADINGS = (
    *("label", "class", "classid", "identity", "identityid", "personid", "person"),
    *("subjectid", "subject", "name", "id"),
)
_BOX = 4
_HEADER_ROWS = 5
_FILE_LIKE = re.compile(r"\w[/\\]\w|\.[A-Za-z]\w{1,3}$")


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
            points = point_columns(cells) or points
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
            entry = entry._replace(landmarks=points_in(cells, points, f"{path}, line {line}"))
        yield entry


def _is_header(cells: list[str]) -> bool:
    """Headings, a title or a count: anything that could not be meant as an image and its label."""
    if any(_FILE_LIKE.search(cell) for cell in cells):
        return False
    numbers = sum(parse_number(cell) is not None for cell in cells)
    return numbers == 0 or len(cells) == 1 or cells == ["0", "1"]  # pandas numbers its columns.


def _label_column(header: list[str]) -> int | None:
    headings = [re.sub("[ _-]", "", cell.lower()) for cell in header]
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
    if len(words) > COORDINATES and None not in map(parse_number, words[-COORDINATES:]):
        return [" ".join(words[:-COORDINATES]), *words[-COORDINATES:]]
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
    if is_face2rec2 and len(extra) == len(numbers) in (_BOX, _BOX + COORDINATES):
        if cells[0] == "1":  # Aligned already.
            return Entry(line, image, label)
        xs, ys = numbers[_BOX : _BOX + 5], numbers[_BOX + 5 :]
        points = [value for point in zip(xs, ys, strict=True) for value in point]
        return Entry(line, image, label, points or None, has_only_box=not points)
    if len(extra) in (COORDINATES, COORDINATES + 1) and len(extra) == len(numbers):
        return Entry(line, image, label, numbers[:COORDINATES])
    return Entry(line, image, label)
