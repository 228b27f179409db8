"""Tables as people save them: cells parted by tabs, semicolons, commas or spaces."""

import csv
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.errors import UserError
from oneflow_face.system.text import read_lines

SPACES = " "

_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_SAMPLED_LINES = 1000
_QUOTED = re.compile(r'(?<![^\s;,])"(?:[^"]|"")*"(?![^\s;,])')
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")

Rows = Iterator[tuple[int, list[str]]]


class Table:
    """A table's delimiter, and an iterator over its rows."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in _SPREADSHEETS:
            raise UserError(f"{path} is a spreadsheet. Save it as CSV (UTF-8) first.")
        self.path, lines = path, enumerate(read_lines(path), start=1)
        sample = list(islice(lines, _SAMPLED_LINES))
        self.delimiter = _delimiter([line for at, line in sample if not _is_comment(at, line)])
        """`SPACES` stands for any run of white space."""
        self._lines = chain(sample, lines)
        self.rows = self._rows()
        """Each row's line number and trimmed cells, without blank lines and `# comments`."""

    @staticmethod
    def spelling(name: str) -> str:
        """Give one form to names that differ only in their spaces, or in how accents are stored."""
        return " ".join(unicodedata.normalize("NFC", name).split())

    def _rows(self) -> Rows:
        for number, line in self._lines:
            if _is_comment(number, line):
                continue
            if '"' not in line:
                cells = line.split(None if self.delimiter == SPACES else self.delimiter)
            elif self.delimiter == SPACES:
                cells = [word or quoted.replace('""', '"') for quoted, word in _WORD.findall(line)]
            else:
                cells = self._quoted_row(number, line)
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells

    def _quoted_row(self, number: int, line: str) -> list[str]:
        """Read the row that starts with `line`, and goes on where a quoted cell has line breaks."""

        def first_row(lines: Iterator[str], *, strict: bool) -> list[str]:
            ended = (each + "\n" for each in lines)
            return next(
                csv.reader(ended, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
            )

        try:
            cells = first_row(iter([line]), strict=False)
            if not cells[-1].endswith("\n"):
                return cells
            cells = first_row(chain([line], (text for _, text in self._lines)), strict=True)
            # Two stray quotation marks would make one cell of all the rows between them.
            broken = (cell for cell in cells if "\n" in cell and self.delimiter in cell)
            if any(map(is_image_name, re.split(f"[\n{self.delimiter}]", "\n".join(broken)))):
                raise csv.Error("it takes in the rows of other images")
        except csv.Error as error:
            raise UserError(
                f"{self.path}, line {number}: a quotation mark is not closed where its cell ends "
                f"({error}). Correct that line."
            ) from None
        return cells


def read_rows(path: Path) -> Rows:
    return Table(path).rows


def parse_number(cell: str) -> float | None:
    """Return the number in a cell, with a decimal point or comma, or None for anything else."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def tidy_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def find_file(root: Path, name: str) -> Path | None:
    """Find a listed file. macOS stores accents apart from their letters, and others do not."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    # Names on disk are UTF-8, whatever the locale says.
    files = (
        root / os.fsdecode(spelling.encode(errors="surrogateescape")) for spelling in spellings
    )
    return next(filter(os.path.isfile, files), None)


def join_paths(words: list[str], root: Path) -> list[str]:
    """Make one cell of each path that has spaces, in a row that was split at spaces.

    A path ends at its image suffix, and starts where it names a file below `root`. If there is no
    such file, the path starts at the first word that is not a number.
    """
    cells: list[str] = []
    while ends := [at + 1 for at, word in enumerate(words) if is_image_name(word)]:
        run, words = words[: ends[0]], words[ends[0] :]
        first_word = next(at for at, word in enumerate(run) if parse_number(word) is None)
        on_disk = (at for at in range(len(run)) if find_file(root, tidy_path(" ".join(run[at:]))))
        start = next(on_disk, first_word) if len(run) > 1 else 0
        cells += [*run[:start], " ".join(run[start:])]
    return cells + words


def plain_heading(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.lower())


def _is_comment(number: int, line: str) -> bool:
    """Excel's `sep=` line counts as a comment."""
    return line == "#" or line.startswith("# ") or (number == 1 and line.startswith("sep="))


def _delimiter(lines: list[str]) -> str:
    bare = list(filter(None, map(str.strip, _QUOTED.sub("x", "\n".join(lines)).split("\n"))))
    counts = {mark: sum(mark in line for line in bare) for mark in "\t;,"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(bare) / 2 else SPACES
