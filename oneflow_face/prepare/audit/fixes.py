"""The actions that a user left in `findings.csv`, as rows to drop and labels to change."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.formats.lists.table import SPACES, Table, parse_number, plain_heading
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.cells import People, folded, readings, spelt
from oneflow_face.prepare.audit.chains import chains

log = logging.getLogger(__name__)

_NEEDED = ("kind", "action", "person", "image", "other")
_ACTIONS = ("drop", "merge", "move")
_NO_ACTION = ("", "keep")
_ABOUT_IMAGES = ("duplicate", "outlier", "quality")
_TITLE_ROWS = 20


@dataclass(frozen=True)
class Fixes:
    dropped: dict[int, str]
    """Rows, each with its reason."""
    merged: dict[int, int]
    """Labels, each with the one that it becomes."""
    moved: int
    labels: np.ndarray
    """Each row's, after merges and moves."""


class _Line(NamedTuple):
    number: int
    kind: str
    action: str
    person: str
    image: str
    other: str
    row: str


def read_fixes(path: Path, images: Images) -> Fixes:
    """Every action must fit `images`. People and images are meant as the source has them."""
    lines = list(_lines(path))
    source = _Source(path, images, lines)
    dropped: dict[int, str] = {}
    dropped_people: dict[int, str] = {}
    merges: list[tuple[int, int]] = []
    moves: dict[int, tuple[int, _Line]] = {}
    for line in lines:
        reason = f"{line.kind or 'a row'}, dropped by {path.name} line {line.number}"
        if line.action == "merge":
            merges.append((source.person(line, line.person), source.person(line, line.other)))
        elif line.action == "move":
            row, label = source.row(line), source.person(line, line.other)
            if (earlier := moves.setdefault(row, (label, line)))[0] != label:
                raise _fault(path, line, f"line {earlier[1].number} moves it to someone else")
        elif line.image:
            dropped.setdefault(source.row(line), reason)
        else:
            dropped_people.setdefault(source.person(line, line.person), reason)
    for row in np.flatnonzero(np.isin(images.labels, list(dropped_people))).tolist():
        if row not in moves:
            dropped.setdefault(row, dropped_people[int(images.labels[row])])
    for row in moves.keys() & dropped.keys():
        raise _fault(path, moves[row][1], f"it moves an image that is also {dropped[row]}")
    if len(dropped) == len(images):
        raise UserError(f"{path} drops every image of {images.path}. Remove some of its rows.")

    labels = np.array(images.labels, np.int32)
    labels[list(moves)] = [label for label, _ in moves.values()]
    merged = chains(merges)
    rows = np.flatnonzero(np.isin(labels, list(merged)))
    labels[rows] = [merged[label] for label in labels[rows].tolist()]
    _warn_of_survivors(
        path, source.people, dropped_people, merged, [to for to, _ in moves.values()]
    )
    if not lines:
        log.warning("%s has no actions left in it, so nothing is changed.", path)
    return Fixes(dropped, merged, len(moves), labels)


def _warn_of_survivors(
    path: Path, people: People, dropped: dict[int, str], merged: dict[int, int], moved_to: list[int]
) -> None:
    kept = {merged.get(each, each) for each in {*merged, *merged.values()} - dropped.keys()}
    kept |= {merged.get(each, each) for each in moved_to}
    for label in dropped:
        if merged.get(label, label) in kept:
            log.warning(
                "%s drops the images filed under %r, but a merge or a move says that others show "
                "the same person. Those are kept; to lose them, drop them too.",
                *(path, people.names[label]),
            )


def _lines(path: Path) -> Iterator[_Line]:
    """Those with an action."""
    table = Table(path)
    headings = _headings(table)
    for number, cells in table.rows:
        if list(map(plain_heading, cells)) == headings:
            continue
        named = dict(zip(headings, cells, strict=False))
        line = _Line(number, *(named.get(field, "") for field in _Line._fields[1:]))
        line = line._replace(kind=line.kind.lower(), action=line.action.lower())
        if line.action in _NO_ACTION:
            continue
        if problem := _problem(line):
            raise _fault(path, line, problem)
        yield line


def _headings(table: Table) -> list[str]:
    rows = islice(table.rows, _TITLE_ROWS)
    found = ([plain_heading(cell) for cell in cells] for _, cells in rows)
    headings = next((row for row in found if len(set(row) & set(_NEEDED)) > 2), [])
    for name in _NEEDED:
        if headings.count(name) != 1:
            raise UserError(
                f"{table.path} has {headings.count(name) or 'no'} columns headed {name!r}. Give "
                f"the findings.csv of `audit`, with its headings {', '.join(_NEEDED)}."
            )
    if table.delimiter == SPACES:
        raise UserError(f"{table.path} does not part its cells by commas, semicolons or tabs.")
    return headings


def _problem(line: _Line) -> str | None:
    if line.action not in _ACTIONS:
        return f"the action {line.action!r} is none of {', '.join(_ACTIONS)}, keep or blank"
    if line.action == "merge" and line.image:
        return "merge joins two whole people, but the row names an image (`move` moves one image)"
    if not line.image and (line.action == "move" or line.kind in _ABOUT_IMAGES):
        return "the row names no image"
    if line.image and line.kind in ("alias", "overlap"):
        return f"an {line.kind} is about a whole person, but the row names an image"
    if not (line.person or line.image):
        return "the row names no person"
    if line.action != "drop" and not line.other:
        return f"{line.action} needs a person in the column `other`"
    return None


def _fault(path: Path, line: _Line, problem: str) -> UserError:
    return UserError(f"{path}, line {line.number}: {problem}. Correct that row, or remove it.")


class _Source:
    """Finds the people and images that lines name."""

    def __init__(self, path: Path, images: Images, lines: Sequence[_Line]) -> None:
        self._path, self._images, self.people = path, images, People(images)
        wanted = {folded(text) for line in lines if line.image for text in readings(line.image)}
        self._rows: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for row in range(len(images) if wanted else 0):
            if (key := folded(name := spelt(images.name(row)))) in wanted:
                self._rows[key].append((row, name))

    def person(self, line: _Line, cell: str) -> int:
        labels = self.people.matching(cell)
        if len(labels) > 1:
            names = " or ".join("'" + self.people.names[label] for label in labels[:5])
            raise _fault(self._path, line, f"{cell!r} could be several people; write {names}")
        if not labels:
            raise self._unknown(line, "person", cell)
        return labels[0]

    def row(self, line: _Line) -> int:
        texts = [text for text in readings(line.image) if folded(text) in self._rows]
        if not texts:
            raise self._unknown(line, "image", line.image)
        alike = self._rows[folded(texts[0])]
        rows = [row for row, name in alike if name == texts[0]] or [row for row, _ in alike]
        if line.person:
            labels, owner = self.people.matching(line.person), int(self._images.labels[rows[0]])
            if not (rows := [row for row in rows if self._images.labels[row] in labels]):
                problem = (
                    f"{line.image!r} is filed under {self.people.names[owner]!r}, not "
                    f"{line.person!r} (the action `move` gives it to the person in `other`)"
                )
                raise _fault(self._path, line, problem)
        if len(rows) > 1 and not (rows := [row for row in rows if row == parse_number(line.row)]):
            problem = f"{line.image!r} is there twice, and the column `row` does not say which"
            raise _fault(self._path, line, problem)
        return rows[0]

    def _unknown(self, line: _Line, what: str, cell: str) -> UserError:
        if "?" in cell or not cell.isascii():
            hint = "If its letters were lost, save the file as CSV (UTF-8)"
        else:
            hint = "If a spreadsheet made a number or a date of it, retype it after an apostrophe"
        return UserError(
            f"{self._path}, line {line.number}: {self._images.path} has no {what} {cell!r}. Give "
            f"the source that was audited, or remove the row. {hint}."
        )
