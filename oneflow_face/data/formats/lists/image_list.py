"""Lists of images with their labels, their five landmarks, or both.

Unless headings say otherwise, a list is read by its shape:

    path                                the folder is the label
    path, label                         in either order
    path, [label,] x1, y1, ... x5, y5
    key, label, ..., path               im2rec
    aligned, path, label, [box, [x1 ... x5, y1 ... y5]]    face2rec2
"""

import os
import posixpath
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES, is_image_name
from oneflow_face.data.formats.lists.label_column import (
    Column,
    default_column,
    named_column,
    undecided,
)
from oneflow_face.data.formats.lists.landmarks import (
    ADVICE,
    COORDINATES,
    MAX_NUMBERS,
    fitting_columns,
    point_columns,
    points_in,
    split_numbers,
)
from oneflow_face.data.formats.lists.table import SPACES, Table, parse_number, tidy_path
from oneflow_face.errors import UserError

_BOX = 4
_HEADER_ROWS = 5
_SAMPLED_ROWS = 10_000
_FILE_LIKE = re.compile(r"\w[/\\]\w|\.[A-Za-z]\w{1,3}$")
_COORDINATE = re.compile(r"(?<![a-z])x(?![a-z])", re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?")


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
    label, and so it is if the columns leave doubt and the images need not be `labelled`. With a
    `person_depth`, the label is the path down to that folder.
    """

    def __init__(
        self,
        path: Path,
        root: Path,
        label_column: str | None = None,
        labelled: bool = True,
        person_depth: int | None = None,
    ) -> None:
        if label_column and person_depth:
            raise UserError("--label-column and --person-depth both give the labels. Drop one.")
        self._person_depth = person_depth
        self.path, self.table, self._labelled = path, Table(path), labelled
        self._header: list[str] = []
        self._points: list[int] = []
        self._label: Column | None = None
        self._rivals: list[tuple[Column, dict[str, str], dict[str, str]]] = []
        """Each column that must agree with the labels, with its values by label and the reverse."""
        self._first_folder: str | None = None
        self._checks_folders = labelled and label_column is None
        rows = self._read(root)
        sample = list(islice(rows, _SAMPLED_ROWS))
        self._rows = chain(sample, rows)
        widest = max((len(row.cells) for row in sample), default=0)
        # Headings that do not line up with the cells are only a title.
        is_longer = self.table.delimiter == SPACES and len(self._header) > widest
        if not self._points and (len(self._header) < widest or is_longer):
            self._header = []
        self._width = max(len(self._header), widest)
        self._is_face2rec2 = not self._points and all(map(_is_face2rec2, sample))
        if sample:
            self._at = sample[0].at
            if not (self._points or self._is_face2rec2):
                self._points = self._points_by_fit(sample)
            self._find_labels(sample, label_column)
        self.label_column = str(self._label or "the images' folders")

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, self._rows)

    def _read(self, root: Path) -> Iterator[_Row]:
        first: _Row | None = None
        for count, (line, cells) in enumerate(self.table.rows):
            at = next((column for column, cell in enumerate(cells) if is_image_name(cell)), None)
            if at is None and not first and count < _HEADER_ROWS and _is_header(cells):
                self._header = cells if len(cells) > 1 else self._header
                self._points = point_columns(cells) or self._points
                continue
            if at is None:
                raise UserError(
                    f"{self.path}, line {line}: no image file in {' '.join(cells)[:200]!r}. Each "
                    f"line needs a label, and a path that ends in {', '.join(IMAGE_SUFFIXES)}."
                )
            row = _Row(line, cells, at)
            if self.table.delimiter == SPACES:
                row = _path_joined(row, root, first.at if first else 0)
                row = row if len(row.cells) == len(self._header) else _names_joined(row)
            if first and row.at != first.at and len(row.cells) == 2 == len(first.cells):
                row = _Row(line, row.cells[::-1], first.at)
            first = first or row
            yield row

    def _points_by_fit(self, sample: list[_Row]) -> list[int]:
        """Find the landmarks among the numbers that end the rows, by their fit to a face."""
        rows = [split_numbers(row.cells)[1] for row in sample if len(row.cells) == self._width]
        rows = [numbers for numbers in rows if COORDINATES <= len(numbers) <= MAX_NUMBERS]
        if not (count := min(map(len, rows), default=0)):
            return []
        start = self._width - count
        usual = int(start == self._at + 1 and count > COORDINATES)  # After a numeric label.
        columns = fitting_columns(self.path, [row[-count:] for row in rows], usual)
        if not columns and (not self._header or any(map(_COORDINATE.search, self._header))):
            raise UserError(f"{self.path}: the numbers in its rows do not form faces. {ADVICE}")
        return [start + column for column in columns]

    def _find_labels(self, sample: list[_Row], wanted: str | None) -> None:
        headings = dict(enumerate(self._header))
        columns = [
            Column(at, headings.get(at, ""), [row.cell(at) for row in sample])
            for at in range(self._width)
            if at != self._at and at not in self._points
        ]
        if wanted is not None:
            self._label = named_column(self.path, columns, wanted)
            return
        if self._header and self._at > 0 and _PANDAS_INDEX.fullmatch(self._header[0]):
            columns = in_layout = columns[1:]
        elif self._is_face2rec2 or (self._at == self._width - 1 and _is_im2rec(columns)):
            in_layout = columns[1:2]
        else:  # Whatever follows the landmarks is the detector's.
            in_layout = [each for each in columns if each.at < max(self._points or [self._width])]
        if not columns or self._person_depth:
            return
        images = [tidy_path(row.cells[row.at]) for row in sample]
        try:
            self._label, rivals = default_column(self.path, columns, in_layout, images)
        except UserError:
            if self._labelled:
                raise
        else:
            self._rivals = [(rival, {}, {}) for rival in rivals if self._labelled]

    def _entry(self, row: _Row) -> Entry:
        self._check_shape(row)
        line, cells, at = row
        image = tidy_path(cells[at])
        label = row.cell(self._label.at) if self._label else self._folder_label(image)
        if not label and self._labelled:
            raise UserError(
                f"{self.path}, line {line}: {image} has no label. Add one, or remove the line."
            )
        self._check_rivals(row, label)
        if any(map(row.cell, self._points)):
            points = points_in(cells, self._points, f"{self.path}, line {line}")
            return Entry(line, image, label, points)
        if self._is_face2rec2 and len(cells) > 3 and cells[0] == "0":  # 1 is aligned already.
            numbers = split_numbers(cells)[1][-COORDINATES:] if cells[3 + _BOX :] else []
            points = [value for xy in zip(numbers[:5], numbers[5:], strict=True) for value in xy]
            return Entry(line, image, label, points or None, has_only_box=not points)
        return Entry(line, image, label)

    def _check_shape(self, row: _Row) -> None:
        """Refuse a row whose cells may have slipped into other columns."""
        if self._is_face2rec2:
            fits = _is_face2rec2(row)
        elif self.table.delimiter == SPACES:  # An empty cell leaves no trace there.
            ends = (min(self._points), max(self._points) + 1) if self._points else ()
            fits = len(row.cells) in (1, self._width, *ends)
        else:
            fits = len(row.cells) <= self._width
        if not fits or row.at != self._at:
            raise UserError(
                f"{self.path}, line {row.line} has its path in cell {row.at + 1} of "
                f"{len(row.cells)}, and other lines in cell {self._at + 1} of {self._width}. Give "
                "all lines the same columns, and put a cell that holds the separator in quotes."
            )

    def _check_rivals(self, row: _Row, label: str) -> None:
        for rival, by_label, by_value in self._rivals:
            value = row.cell(rival.at)
            if value and (
                by_label.setdefault(label, value) != value
                or by_value.setdefault(value, label) != label
            ):
                raise undecided(
                    self.path,
                    f"{self._label} and {rival} tell different people apart, from line {row.line}",
                )

    def _folder_label(self, image: str) -> str:
        if depth := self._person_depth:
            folders = image.lstrip("/").split("/")[:-1]
            return "/".join(folders[:depth]) if len(folders) >= depth else ""
        folder = posixpath.dirname(image)
        first = self._first_folder = self._first_folder or folder
        # Folders under several parents may be group/person, or person/video.
        if (
            self._checks_folders
            and folder
            and posixpath.dirname(folder) != posixpath.dirname(first)
        ):
            raise undecided(
                self.path,
                f"it has no labels, and in {first} and {folder} more than one folder could be the "
                "person. --person-depth N takes the path down to folder N",
            )
        return posixpath.basename(folder)


def _is_im2rec(columns: list[Column]) -> bool:
    """Tell whether the columns before the path are a key and labels, of which the first counts."""
    if len(columns) < 2:
        return False
    keys, further = columns[0].cells, [cell for column in columns[2:] for cell in column.cells]
    could_be_labels = 1 < len(set(keys)) < len(keys)
    return not could_be_labels and None not in map(parse_number, keys + further)


def _is_face2rec2(row: _Row) -> bool:
    if row.at != 1 or row.cells[0] not in ("0", "1") or len(row.cells) < 3:
        return False
    extra = row.cells[3:]
    return len(extra) in (0, _BOX, _BOX + COORDINATES) and None not in map(parse_number, extra)


def _is_header(cells: list[str]) -> bool:
    """Headings, a title or a count: anything that could not be meant as an image and its label."""
    if any(_FILE_LIKE.search(cell) for cell in cells):
        return False
    numbers = sum(parse_number(cell) is not None for cell in cells)
    pandas_numbers = [cell for cell in cells if cell] == [str(at) for at in range(numbers)]
    return numbers == 0 or len(cells) == 1 or pandas_numbers


def _path_joined(row: _Row, root: Path, usual_start: int) -> _Row:
    """Put together a path that has spaces, in a list whose cells are parted by spaces."""
    line, words, end = row
    start = next((at for at in range(end) if parse_number(words[at]) is None), end)
    if end and not start == end == usual_start:
        # Only the disk can say where such a path begins.
        paths = ((at, tidy_path(" ".join(words[at : end + 1]))) for at in range(end + 1))
        present = (at for at, path in paths if os.path.exists(root / path))  # noqa: PTH110
        start = next(present, min(max(start, usual_start), end))
    return _Row(line, [*words[:start], " ".join(words[start : end + 1]), *words[end + 1 :]], start)


def _names_joined(row: _Row) -> _Row:
    """Make one cell of the words before or after the path, if they have the shape of a name."""
    if len(row.cells) < 3:
        return row
    image = row.cells[row.at]

    def joined(words: list[str]) -> list[str]:
        name, numbers = split_numbers(words)
        name = name if len(numbers) >= COORDINATES else words
        text = " ".join(name)
        is_name = len(name) > 1 and (
            text in tidy_path(image).split("/")
            # "Zoë de Wit" is a name, while "Ann left", "Ann F" and "Ann 2" are two columns.
            or not (re.search(r"\d| [A-Z]$", text) or name[0].islower() or name[-1].islower())
        )
        return [text, *words[len(name) :]] if is_name else words

    before = joined(row.cells[: row.at])
    return _Row(row.line, [*before, image, *joined(row.cells[row.at + 1 :])], len(before))
