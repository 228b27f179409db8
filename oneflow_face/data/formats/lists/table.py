"""Tables as people save them: cells parted by tabs, semicolons, commas or spaces."""

import csv
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system.text import read_text

SPACES = " "

_SAMPLED_LINES = 200
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_QUOTED = re.compile(r'"[^"]*"')
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")

Rows = Iterator[tuple[int, list[str]]]


def read_rows(path: Path) -> Rows:
    """Yield each row's line number and trimmed cells. Blank lines and `# comments` are left out."""
    return read_table(path)[1]


def read_table(path: Path) -> tuple[str, Rows]:
    """The delimiter, which is `SPACES` for any run of white space, and the rows."""
    text = read_text(path)
    delimiter = _delimiter(list(islice(filter(str.strip, _lines(text)), _SAMPLED_LINES)))
    rows = _split_words(text) if delimiter == SPACES else _split_cells(text, delimiter, path)
    return delimiter, _trimmed(rows)


def parse_number(cell: str) -> float | None:
    """The number in a cell, with a decimal point or comma; None if it holds anything else."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def tidy_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def _lines(text: str) -> Iterator[str]:
    """The lines, one at a time. Comments, and Excel's `sep=` line, come out blank."""
    for match in _LINE.finditer(text):
        line = match[0]
        is_hint = match.start() == 0 and line.startswith("sep=")
        yield "\n" if is_hint or line.startswith(("# ", "#\n")) else line


def _delimiter(lines: list[str]) -> str:
    bare = [_QUOTED.sub("x", line.strip()) for line in lines]
    counts = {mark: sum(mark in line for line in bare) for mark in "\t;,"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(bare) / 2 else SPACES


def _split_words(text: str) -> Rows:
    for number, line in enumerate(_lines(text), start=1):
        if '"' in line:
            yield (
                number,
                [word or quoted.replace('""', '"') for quoted, word in _WORD.findall(line)],
            )
        else:
            yield number, line.split()


def _split_cells(text: str, delimiter: str, path: Path) -> Rows:
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            # An open quotation mark would swallow the rows after it.
            if reader.line_num > number:
                raise csv.Error("a quotation mark is not closed on its line")
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Correct that line.") from None


def _trimmed(rows: Rows) -> Rows:
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells
