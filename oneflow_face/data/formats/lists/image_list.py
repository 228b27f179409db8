"""Lists of images with their labels, their five landmarks, or both.

Headings may name the label and the landmarks. Otherwise a list has one of these shapes:

    path                                the folder is the label
    path, label                         in either order
    path, [label,] x1, y1, ... x5, y5
    key, label, ..., path               im2rec
    aligned, path, label, [box, [x1 ... x5, y1 ... y5]]    face2rec2
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from posixpath import basename, dirname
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
    point_columns,
    points_in,
    split_numbers,
)
from oneflow_face.data.formats.lists.table import SPACES, Table, join_paths, parse_number, tidy_path
from oneflow_face.errors import UserError

_HEADER_ROWS = 5
_SAMPLED_ROWS = 10_000
_FACE2REC2_WIDTHS = (3, 7, 17)
_FACE2REC2_POINTS = [7, 12, 8, 13, 9, 14, 10, 15, 11, 16]
_MISSING_VALUES = {"NA", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"}
_FILE_LIKE = re.compile(r"\w[/\\]\w|\.[A-Za-z]\w{1,3}$")
_COORDINATE = re.compile(r"(?<![a-z])(x|lmk?|kps?|pts?)(?![a-z])|landmark|point|^\d+$", re.I)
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

    @property
    def path_at(self) -> int:
        return next(at for at, cell in enumerate(self.cells) if is_image_name(cell))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class ImageList:
    """An iterator over the images of a list, whose paths start from `root`.

    The first rows settle the layout. An image's folder is its label if no column holds labels, or
    if the columns leave doubt and the images need not be `labelled`. With a `person_depth`, the
    label is the path down to that folder.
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
        self.path, self.table = path, Table(path)
        self._labelled, self._person_depth = labelled, person_depth
        self._checks_folders, self._first_folder = labelled and label_column is None, ""
        self._header: list[str] = []
        rows = self._read(root)
        if not (sample := list(islice(rows, _SAMPLED_ROWS))):
            raise UserError(f"{path} lists no images. Each line needs a path and a label.")
        self._rows, self._path_at = chain(sample, rows), sample[0].path_at
        self._points = point_columns(self._header)
        widest = max(len(row.cells) for row in sample)
        # Headings that do not line up with the cells are only a title.
        spare = len(self._header) - widest
        if not self._points and (spare < 0 or (spare and self.table.delimiter == SPACES)):
            self._header = []
        self._width = max(len(self._header), widest)
        self._is_face2rec2 = not self._points and all(map(_is_face2rec2, sample))
        if not (self._points or self._is_face2rec2):
            self._points = self._points_by_shape(sample)
        self._label, others = self._find_labels(sample, label_column)
        self._others = [(column, dict[str, str](), dict[str, str]()) for column in others]
        """Each column that must agree with the labels, with its values by label and the reverse."""
        self.label_column = str(self._label or "the images' folders")

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, self._rows)

    def _read(self, root: Path) -> Iterator[_Row]:
        """Yield the rows that have an image, and keep the header that comes before them."""
        width = 0
        for count, (line, cells) in enumerate(self.table.rows):
            if any(map(is_image_name, cells)):
                if self.table.delimiter == SPACES and len(cells) != width:
                    cells = _join_folder_name(_Row(line, join_paths(cells, root)))
                width = width or len(cells)
                yield _Row(line, cells)
            elif not width and count < _HEADER_ROWS and _is_header(cells):
                self._header = cells if len(cells) > 1 else self._header
            else:
                raise UserError(
                    f"{self.path}, line {line}: no image file in {' '.join(cells)[:200]!r}. Each "
                    f"line needs a label, and a path that ends in {', '.join(IMAGE_SUFFIXES)}."
                )

    def _points_by_shape(self, sample: list[_Row]) -> list[int]:
        """Return the columns of ten numbers that end a row, straight after its path and label."""
        if all(len(split_numbers(row.cells)[1]) < COORDINATES for row in sample):
            return []
        if self._width <= 2 + COORDINATES:
            return list(range(self._width - COORDINATES, self._width))
        if not self._header or any(map(_COORDINATE.search, self._header)):
            raise UserError(f"{self.path}: it is not clear which numbers are landmarks. {ADVICE}")
        return []

    def _find_labels(
        self, sample: list[_Row], wanted: str | None
    ) -> tuple[Column | None, list[Column]]:
        """Return the label's column or None for folders, and the columns that must agree."""
        headings = dict(enumerate(self._header))
        columns = [
            Column(at, headings.get(at, ""), [row.cell(at) for row in sample])
            for at in range(self._width)
            if at != self._path_at and at not in self._points
        ]
        if wanted is not None:
            return named_column(self.path, columns, wanted), []
        if self._header and self._path_at > 0 and _PANDAS_INDEX.fullmatch(self._header[0]):
            columns = in_layout = columns[1:]
        elif self._is_face2rec2 or (self._path_at == self._width - 1 and _is_im2rec(columns)):
            in_layout = columns[1:2]
        else:  # Whatever follows the landmarks is the detector's.
            in_layout = [each for each in columns if each.at < max(self._points or [self._width])]
        if not columns or self._person_depth:
            return None, []
        images = [tidy_path(row.cells[row.path_at]) for row in sample]
        try:
            label, others = default_column(self.path, columns, in_layout, images)
        except UserError:
            if self._labelled:
                raise
            return None, []
        return label, others if self._labelled else []

    def _entry(self, row: _Row) -> Entry:
        self._check_shape(row)
        (line, cells), where = row, f"{self.path}, line {row.line}"
        image = tidy_path(cells[self._path_at])
        label = row.cell(self._label.at) if self._label else self._folder_label(image)
        if label in _MISSING_VALUES and label not in image.split("/") and self._labelled:
            raise UserError(
                f"{where}: the label {label!r} is not a number or a name, but marks a missing "
                "value. Correct it, or remove the line."
            )
        if not label and self._labelled:
            raise UserError(f"{where}: {image} has no label. Add one, or remove the line.")
        for other, values, labels in self._others:
            if (value := row.cell(other.at)) and (
                values.setdefault(label, value) != value or labels.setdefault(value, label) != label
            ):
                problem = f"{self._label} and {other} tell different people apart, from line {line}"
                raise undecided(self.path, problem)
        has_box = self._is_face2rec2 and cells[0] == "0" and len(cells) > 3  # 1 means aligned.
        points = _FACE2REC2_POINTS if has_box else self._points
        if any(map(row.cell, points)):
            return Entry(line, image, label, points_in(cells, points, where))
        return Entry(line, image, label, has_only_box=has_box)

    def _check_shape(self, row: _Row) -> None:
        """Refuse a row whose cells may have slipped into other columns."""
        if self._is_face2rec2:
            fits = _is_face2rec2(row)
        elif self.table.delimiter == SPACES:  # An empty cell leaves no trace there.
            ends = (min(self._points), max(self._points) + 1) if self._points else ()
            fits = len(row.cells) in (1, self._width, *ends)
        else:
            fits = len(row.cells) <= self._width
        if not fits or row.path_at != self._path_at:
            raise UserError(
                f"{self.path}, line {row.line} has its path in cell {row.path_at + 1} of "
                f"{len(row.cells)}, and other lines in cell {self._path_at + 1} of {self._width}. "
                "Give all lines the same columns, and put a cell that holds the separator in "
                "quotes."
            )

    def _folder_label(self, image: str) -> str:
        if depth := self._person_depth:
            folders = image.lstrip("/").split("/")[:-1]
            return "/".join(folders[:depth]) if len(folders) >= depth else ""
        folder = dirname(image)
        first = self._first_folder = self._first_folder or folder
        # Folders under several parents may be group/person, or person/video.
        if self._checks_folders and folder and dirname(folder) != dirname(first):
            raise undecided(
                self.path,
                f"it has no labels, and in {first} and {folder} more than one folder could be the "
                "person. --person-depth N takes the path down to folder N",
            )
        return basename(folder)


def _is_im2rec(columns: list[Column]) -> bool:
    """Tell whether the columns before the path are a key and labels, of which the first counts."""
    if len(columns) < 2:
        return False
    keys, further = columns[0].cells, [cell for column in columns[2:] for cell in column.cells]
    could_be_labels = 1 < len(set(keys)) < len(keys)
    return not could_be_labels and None not in map(parse_number, keys + further)


def _is_face2rec2(row: _Row) -> bool:
    fits = len(row.cells) in _FACE2REC2_WIDTHS and row.cells[0] in ("0", "1") and row.path_at == 1
    return fits and None not in map(parse_number, row.cells[3:])


def _is_header(cells: list[str]) -> bool:
    """Tell headings, a title or a count from a row that could be meant as an image and a label."""
    if any(_FILE_LIKE.search(cell) for cell in cells):
        return False
    numbers = sum(parse_number(cell) is not None for cell in cells)
    pandas_numbers = [cell for cell in cells if cell] == [str(at) for at in range(numbers)]
    return numbers == 0 or len(cells) == 1 or pandas_numbers


def _join_folder_name(row: _Row) -> list[str]:
    """Make one cell of the words before or after the path, if they spell one of its folders."""
    cells, at = row.cells, row.path_at

    def joined(words: list[str]) -> list[str]:
        name = " ".join(words)
        return [name] if name and name in tidy_path(cells[at]).split("/") else words

    return [*joined(cells[:at]), cells[at], *joined(cells[at + 1 :])]
