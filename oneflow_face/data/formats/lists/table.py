"""Tables as people save them: cells parted by tabs, semicolons, commas or spaces."""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system.text import Lines

SPACES = " "

_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_SAMPLED_LINES = 200
_BLANKS = " \t\v\f"
_QUOTED = re.compile(r'"[^"]*"')
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_ASCII_WORD = re.compile(_WORD.pattern, re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")

Rows = Iterator[tuple[int, list[str]]]


class Table:
    """A file's rows, which can be gone through once.

    A code page may be misread, and its no-break space be half of a letter. So only in Unicode is
    anything but ASCII taken for white space.
    """

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in _SPREADSHEETS:
            raise UserError(f"{path} is a spreadsheet. Save it as CSV (UTF-8) first.")
        self.path, self._text = path, Lines(path)
        lines = _uncommented(self._text)
        sample = list(islice((each for each in lines if each[1].strip()), _SAMPLED_LINES))
        self.delimiter = _delimiter([line for _, line in sample])
        """`SPACES` stands for any run of white space."""
        split = self._split_words if self.delimiter == SPACES else self._split_cells
        self.rows = self._trimmed(split(chain(sample, lines)))
        """Each row's line number and trimmed cells, without blank lines and `# comments`."""

    def spelling(self, name: str) -> str:
        """One form for the names that differ only in their spaces, or in how accents are stored."""
        if self._text.in_code_page:
            return re.sub(f"[{_BLANKS}]+", " ", name)
        return " ".join(unicodedata.normalize("NFC", name).split())

    def _split_words(self, lines: Iterator[tuple[int, str]]) -> Rows:
        for number, line in lines:
            if '"' in line or self._text.in_code_page:
                words = (_ASCII_WORD if self._text.in_code_page else _WORD).findall(line)
                yield number, [word or quoted.replace('""', '"') for quoted, word in words]
            else:
                yield number, line.split()

    def _split_cells(self, lines: Iterator[tuple[int, str]]) -> Rows:
        for number, line in lines:
            if '"' not in line:
                yield number, line.split(self.delimiter)
                continue
            reader = csv.reader([line, ""], delimiter=self.delimiter, skipinitialspace=True)
            try:
                cells = next(reader)
                if reader.line_num > 1:
                    raise csv.Error("a quotation mark is not closed on its line")
            except csv.Error as error:
                raise UserError(
                    f"{self.path}, line {number}: {error}. Correct that line."
                ) from None
            yield number, cells

    def _trimmed(self, rows: Rows) -> Rows:
        for number, cells in rows:
            blanks = _BLANKS if self._text.in_code_page else None
            cells = [cell.strip(blanks) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells


def read_rows(path: Path) -> Rows:
    return Table(path).rows


def parse_number(cell: str) -> float | None:
    """The number in a cell, with a decimal point or comma; None if it holds anything else."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def tidy_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def plain_heading(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.lower())


def _uncommented(lines: Lines) -> Iterator[tuple[int, str]]:
    """The numbered lines, but for comments and Excel's `sep=` line."""
    for number, line in enumerate(lines, start=1):
        if not (line == "#" or line.startswith("# ") or (number == 1 and line.startswith("sep="))):
            yield number, line


def _delimiter(lines: list[str]) -> str:
    bare = [_QUOTED.sub("x", line.strip()) for line in lines]
    counts = {mark: sum(mark in line for line in bare) for mark in "\t;,"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(bare) / 2 else SPACES
