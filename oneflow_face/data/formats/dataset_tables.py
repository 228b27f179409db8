"""The two tables in a dataset folder: the name of each label, and what was left out."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.lists.table import parse_number, read_rows
from oneflow_face.errors import UserError

_NAME_MAP_COLUMNS = ["label", "name", "source", "images"]
# A spreadsheet would run a cell that starts with one of these, so an apostrophe goes first.
_GUARDED = ("=", "+", "-", "@", "'")
_ONE_LINE = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})


def write_name_map(path: Path, rows: Iterable[tuple[int, str, str, int]]) -> None:
    _write(path, _NAME_MAP_COLUMNS, rows)


def read_name_map(path: Path) -> dict[int, str] | None:
    """Each label's name, or None if this is some other table."""
    rows = read_rows(path)
    if next(rows, (0, []))[1][:2] != _NAME_MAP_COLUMNS[:2]:
        return None
    names = {}
    for line, cells in rows:
        label = parse_number(cells[0])
        if len(cells) < 2 or label is None or label % 1 != 0:
            raise UserError(f"{path}, line {line}: expected a label and a name. Correct that line.")
        names[int(label)] = cells[1].removeprefix("'")
    return names


def write_skipped(path: Path, skipped: Iterable[Skipped]) -> None:
    _write(path, Skipped._fields, skipped)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: str | int) -> str | int:
    if isinstance(cell, int):
        return cell
    text = cell.translate(_ONE_LINE)
    return "'" + text if text != text.lstrip() or text.startswith(_GUARDED) else text
