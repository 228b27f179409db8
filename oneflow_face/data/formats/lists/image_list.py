"""Lists of images with their labels, their five landmarks, or both.

Path and label come in either order, or as in im2rec's `.lst` and face2rec2's.
"""

import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES, is_image_name
from oneflow_face.data.formats.lists.label_column import Column, likely_column, named_column
from oneflow_face.data.formats.lists.landmarks import (
    ADVICE,
    COORDINATES,
    MAX_NUMBERS,
    describe_columns,
    fitting_columns,
    point_columns,
    points_in,
    split_numbers,
)
from oneflow_face.data.formats.lists.table import SPACES, Table, parse_number, tidy_path
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_BOX = 4
_SMALLEST_FACE = 8
_HEADER_ROWS = 5
_SAMPLED_ROWS = 10_000
_FILE_LIKE = re.compile(r"\w[/\\]\w|\.[A-Za-z]\w{1,3}$")


class Entry(NamedTuple):
    line: int
    path: str
    label: str
    landmarks: list[float] | None = None
    """x1, y1, ... x5, y5"""
    has_only_box: bool = False


class _Row(NamedTuple):
    line: int
    cells: list[str]
    at: int
    """The path's column."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class ImageList:
    """The images of a list, whose paths start from `root`. They can be gone through once.

    The first rows settle the layout. Where no column holds labels, each image's folder is its
    label, and so it is if the columns leave doubt and the images need not be `labelled`.
    """

    def __init__(
        self, path: Path, root: Path, label_column: str | None = None, labelled: bool = True
    ) -> None:
        self.path, self.table = path, Table(path)
        self._header: list[str] = []
        self._points: list[int] = []
        self._label: Column | None = None
        self._parents: dict[str, str] | None = {} if labelled else None
        rows = self._read(root)
        sample = list(islice(rows, _SAMPLED_ROWS))
        if self.table.delimiter == SPACES and self._has_spaced_names(sample, label_column):
            sample, rows = list(map(_names_joined, sample)), map(_names_joined, rows)
        self._rows = chain(sample, rows)
        self._is_face2rec2 = not self._points and all(map(_is_face2rec2, sample))
        self._is_bare = bool(sample) and len(sample[0].cells) == 1 and not self._header
        self._usual, self._needs_label = 0, labelled
        self._is_narrow = all(len(row.cells) <= COORDINATES for row in sample)
        if sample:
            self._points = self._points or self._fitting_points(sample)
            self._label = self._label_column(sample, label_column, labelled)
        self.label_column = str(self._label or "the images' folders")

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, self._rows)

    def _read(self, root: Path) -> Iterator[_Row]:
        leading, started = 0, False
        for row, (line, cells) in enumerate(self.table.rows):
            at = next((column for column, cell in enumerate(cells) if is_image_name(cell)), None)
            if at is None and not started and row < _HEADER_ROWS and _is_header(cells):
                self._header = cells if len(cells) > 1 else self._header
                self._points = point_columns(cells) or self._points
                continue
            if at is None:
                raise UserError(
                    f"{self.path}, line {line}: no image file in {' '.join(cells)[:200]!r}. Each "
                    f"line needs a label, and a path that ends in {', '.join(IMAGE_SUFFIXES)}."
                )
            if self.table.delimiter == SPACES:
                cells, at = _path_joined(cells, at, root, leading)
            leading, started = at, True
            yield _Row(line, cells, at)

    def _has_spaced_names(self, sample: list[_Row], label_column: str | None) -> bool:
        """Whether neighbouring words are one name, rather than columns."""
        widths = {len(row.cells) for row in sample}
        if len(widths) != 1:
            return True
        if label_column or widths == {len(self._header)}:
            return False
        words, numbers = split_numbers(sample[0].cells)
        width = len(words if len(numbers) >= COORDINATES else sample[0].cells)
        columns = [column for column in self._columns(sample) if column.at < width][:3]
        is_numbered = bool(columns) and all(map(str.isdecimal, columns[0].cells))
        return not (is_numbered and sample[0].at == 0) and not any(c.is_other_data for c in columns)

    def _columns(self, sample: list[_Row]) -> list[Column]:
        width = max(len(self._header), *(len(row.cells) for row in sample))
        headings = dict(enumerate(self._header))
        return [
            Column(at, headings.get(at, ""), [row.cell(at) for row in sample])
            for at in range(width)
            if at != sample[0].at and at not in self._points
        ]

    def _fitting_points(self, sample: list[_Row]) -> list[int]:
        rows = [(row.at, *split_numbers(row.cells)) for row in sample if not _is_face2rec2(row)]
        rows = [row for row in rows if COORDINATES <= len(row[2]) <= MAX_NUMBERS]
        if not rows:
            return []
        shapes = Counter((at, len(words), len(numbers)) for at, words, numbers in rows)
        at, start, width = shapes.most_common(1)[0][0]
        usual = int(start == at + 1 and width > COORDINATES)  # After a label that is a number.
        alike = [
            numbers for _, words, numbers in rows if (len(words), len(numbers)) == (start, width)
        ]
        if columns := fitting_columns(alike, usual):
            log.info(
                "%s: reading %s from column %d on.",
                *(self.path, describe_columns(columns), start + columns[0] + 1),
            )
            return [start + column for column in columns]
        if not self._header and width - usual in (COORDINATES, COORDINATES + 1):
            raise UserError(f"{self.path}: the numbers in its rows do not form faces. {ADVICE}")
        log.warning("%s: found no landmarks in its numbers, so images are used whole.", self.path)
        return []

    def _label_column(
        self, sample: list[_Row], wanted: str | None, labelled: bool
    ) -> Column | None:
        columns, self._usual = self._columns(sample), _usual_column(sample[0], self._points)
        if wanted is not None:
            self._usual = -1
            return named_column(self.path, columns, wanted)
        if self._is_bare or not columns:
            return None
        if not self._header:
            columns = self._without_known_extras(columns, sample[0].at)
        try:
            images = [row.cells[row.at] for row in sample]
            return likely_column(self.path, columns, self._usual, images)
        except UserError:
            if labelled:
                raise
            return None

    def _without_known_extras(self, columns: list[Column], at: int) -> list[Column]:
        """Only the usual column, if the others are what im2rec, face2rec2 or a box would add."""
        usual = next((column for column in columns if column.at == self._usual), columns[0])
        key, last = columns[0], columns[-1]
        is_im2rec = at > last.at and key.distinct == len(key.cells)
        sides = (parse_number(cell) or 0 for column in columns[-2:] for cell in column.cells)
        has_box = last.at == usual.at + _BOX and min(sides) >= _SMALLEST_FACE
        if self._is_face2rec2 and (usual.distinct > 1 or key.distinct == 1):
            return [usual]
        if is_im2rec and len(columns) == 2:
            return [usual]
        return [usual] if usual.repeats and (is_im2rec or has_box) else columns

    def _folder_label(self, image: str) -> str:
        """`train/Ann` and `val/Ann` are one person, and `Ann/1` and `Bob/1` are not."""
        parent, label = posixpath.split(posixpath.dirname(image))
        if self._parents is not None and self._parents.setdefault(label, parent) != parent:
            log.warning(
                "%s has no labels, so folders of one name are one person: %s and %s, for example. "
                "If they are not, add a label to each line.",
                *(self.path, f"{self._parents[label]}/{label}", f"{parent}/{label}"),
            )
            self._parents = None
        return label

    def _entry(self, row: _Row) -> Entry:
        line, cells, at = row
        image = tidy_path(cells[at])
        if self._is_bare and not self._label and len(cells) > 1:
            raise UserError(
                f"{self.path}, line {line} has a label, but the lines before it have none. "
                "Add theirs."
            )
        if self._label is None:
            label = self._folder_label(image)
        elif self._label.at == at == self._usual:  # This row has the two the other way round.
            label = row.cell(_usual_column(row, self._points)) if len(cells) > 1 else ""
        else:
            label = row.cell(self._label.at) if self._label.at != at else ""
        if not label and (self._label or self._needs_label):
            raise UserError(
                f"{self.path}, line {line}: {image} has no label. Add one, or remove the line."
            )
        if any(map(row.cell, self._points)):
            return Entry(
                line, image, label, points_in(cells, self._points, f"{self.path}, line {line}")
            )
        if len(cells) > 3 and cells[0] == "0" and _is_face2rec2(row):  # 1 is aligned already.
            numbers = split_numbers(cells)[1][-COORDINATES:] if cells[3 + _BOX :] else []
            points = [
                value for point in zip(numbers[:5], numbers[5:], strict=True) for value in point
            ]
            return Entry(line, image, label, points or None, has_only_box=not points)
        if (
            self._is_narrow
            and len(split_numbers(cells)[1] if cells[COORDINATES:] else ()) >= COORDINATES
            and not _is_face2rec2(row)
        ):
            raise UserError(
                f"{self.path}, line {line} seems to have landmarks, but the first "
                f"{_SAMPLED_ROWS:,} rows have none. {ADVICE}"
            )
        return Entry(line, image, label)


def _usual_column(row: _Row, points: list[int]) -> int:
    """After the path if anything is; else im2rec's first label, or the one cell before it."""
    if len(row.cells) > row.at + 1 and row.at + 1 not in points:
        return row.at + 1
    return max(min(row.at - 1, 1), 0)


def _is_face2rec2(row: _Row) -> bool:
    extra = row.cells[3:]
    if row.at != 1 or row.cells[0] not in ("0", "1") or len(row.cells) < 3:
        return False
    return len(extra) in (0, _BOX, _BOX + COORDINATES) and None not in map(parse_number, extra)


def _is_header(cells: list[str]) -> bool:
    """Headings, a title or a count: anything that could not be meant as an image and its label."""
    if any(_FILE_LIKE.search(cell) for cell in cells):
        return False
    numbers = sum(parse_number(cell) is not None for cell in cells)
    pandas_numbers = [cell for cell in cells if cell] == [str(at) for at in range(numbers)]
    return numbers == 0 or len(cells) == 1 or pandas_numbers


def _path_joined(words: list[str], end: int, root: Path, usual_start: int) -> tuple[list[str], int]:
    """Put together a path that has spaces in a space-parted list."""
    start = next((at for at in range(end) if parse_number(words[at]) is None), end)
    if end and not start == end == usual_start:
        # Only the disk can say where such a path begins.
        paths = ((at, tidy_path(" ".join(words[at : end + 1]))) for at in range(end + 1))
        start = next((at for at, path in paths if os.path.exists(root / path)), start)  # noqa: PTH110
    return [*words[:start], " ".join(words[start : end + 1]), *words[end + 1 :]], start


def _names_joined(row: _Row) -> _Row:
    before, after = _as_name(row.cells[: row.at]), _as_name(row.cells[row.at + 1 :])
    return _Row(row.line, [*before, row.cells[row.at], *after], len(before))


def _as_name(words: list[str]) -> list[str]:
    """The words as one cell, unless they are all numbers. Landmarks stay apart."""
    if len(words) < 2 or None not in map(parse_number, words):
        return words
    name, numbers = split_numbers(words)
    if len(numbers) >= COORDINATES:
        return [" ".join(name), *words[len(name) :]]
    return [" ".join(words)]
