"""Read the actions that a user left in `findings.csv`, as rows to drop and labels to change."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.formats.lists.table import SPACES, Table, parse_number, plain_heading
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.checksums import Checksums, has_changed
from oneflow_face.prepare.audit.csv_names import PersonNames, portable, printable, unescape_cell
from oneflow_face.prepare.audit.findings import END, HAS_END_ROW

log = logging.getLogger(__name__)

_NEEDED = ("kind", "action", "person", "image", "other")
_ACTIONS = ("drop", "merge", "move")
_NO_ACTION = ("", "keep")
_ABOUT_IMAGES = ("duplicate", "outlier", "quality")
_TITLE_ROWS = 20
_LEAST_LIKENESS = 0.9
"""This lies just under the lowest threshold that an audit chooses for duplicates."""


@dataclass(frozen=True)
class Fixes:
    dropped: dict[int, str]
    """The reason for each row that is dropped."""
    merged: dict[int, int]
    """The label that each merged label becomes."""
    moved: int
    labels: np.ndarray
    """The label of each row, after merges and moves."""


class _Line(NamedTuple):
    number: int
    kind: str
    action: str
    person: str
    image: str
    other: str
    row: str
    score: str
    checksums: str | None
    """None in a file without that column: a user's own, or findings of format 1."""


def read_fixes(path: Path, images: Images) -> Fixes:
    """Read the actions, and refuse any that does not fit `images`.

    A name always means the person or image as the source has it, before any other action.
    """
    people = PersonNames(images)
    lines = list(_lines(path, people))
    source = _Source(path, images, people, lines)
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
            dropped.setdefault(row := source.row(line), reason)
            if line.kind == "duplicate" and line.other:
                source.check_copy(line, row)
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
    merged = _follow_merges(merges)
    rows = np.flatnonzero(np.isin(labels, list(merged)))
    labels[rows] = [merged[label] for label in labels[rows].tolist()]
    _check_survivors(path, people, dropped_people, merged, [to for to, _ in moves.values()])
    if not lines:
        log.info("%s has no actions in it, so nothing is changed.", path)
    return Fixes(dropped, merged, len(moves), labels)


def _follow_merges(merges: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Apply (label, into) merges in order, and map each label that goes to the one that stays."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to load.

    groups, kept = DisjointSet(chain.from_iterable(merges)), dict[int, int]()
    for label, into in merges:
        survivor = kept.get(groups[into], into)
        groups.merge(label, into)
        kept[groups[into]] = survivor
    return {label: kept[groups[label]] for label in groups if kept[groups[label]] != label}


def _check_survivors(
    path: Path,
    people: PersonNames,
    dropped: dict[int, str],
    merged: dict[int, int],
    moved_to: list[int],
) -> None:
    """Refuse to drop a person under one name while a merge or move keeps them under another."""
    kept = {merged.get(each, each) for each in {*merged, *merged.values()} - dropped.keys()}
    kept |= {merged.get(each, each) for each in moved_to}
    for label in dropped:
        if merged.get(label, label) in kept:
            raise UserError(
                f"{path} drops {people.names[label]!r} ({dropped[label]}), but a merge or a move "
                "says that images which stay show the same person. Drop those too, or blank one "
                "of the actions."
            )


def _lines(path: Path, people: PersonNames) -> Iterator[_Line]:
    """Yield the rows that have an action. A row that starts with # is a comment."""
    table = Table(path)
    headings = _headings(table)
    is_whole = plain_heading(HAS_END_ROW) not in headings
    for number, cells in table.rows:
        if list(map(plain_heading, cells)) == headings:
            continue
        named = dict.fromkeys(headings, "") | dict(zip(headings, cells, strict=False))
        line = _Line(
            number=number,
            kind=named["kind"].lower(),
            action=named["action"].lower(),
            person=named["person"],
            image=named["image"],
            other=named["other"],
            row=named.get("row", ""),
            score=named.get("score", ""),
            checksums=named.get("checksums"),
        )
        is_whole |= line.kind == END
        if line.action in _NO_ACTION:
            continue
        if cells[0].startswith("#"):
            if headings[0] in _NEEDED[2:] and people.matching(cells[0].split("/")[0]):
                doubt = f"{cells[0]!r} is a comment or a name (a name needs an apostrophe first)"
                raise _fault(path, line, doubt)
            continue
        if problem := _problem(line):
            raise _fault(path, line, problem)
        yield line
    if not is_whole:
        raise UserError(
            f"{path} has lost its row of the kind {END!r}, so a spreadsheet may have cut it short. "
            f"Edit the findings in a text editor, or remove the heading {HAS_END_ROW}."
        )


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


def _likeness(images: Images, first: int, second: int) -> float:
    """Return the correlation of two whole pictures, by which an audit scores copies."""
    from oneflow_face.data.images.decode import decode_into
    from oneflow_face.inference.embed import unit
    from oneflow_face.prepare.audit.scan import signature  # Slow to load.

    pixels = np.empty((2, 112, 112, 3), np.uint8)
    try:
        for row, out in zip((first, second), pixels, strict=True):
            decode_into(images.image(row), out)
    except ImageError:
        return 0
    one, other = unit(np.stack([signature(each) for each in pixels]), np.float32)
    return 1 if np.array_equal(pixels[0], pixels[1]) else float(one @ other)


class _Source:
    """Finds the people and images that lines name, and refuses those that have changed."""

    def __init__(
        self, path: Path, images: Images, people: PersonNames, lines: Sequence[_Line]
    ) -> None:
        self._path, self._images, self.people = path, images, people
        self._checksums = Checksums(images, people)
        cells = [line.image for line in lines if line.image]
        cells += [line.other for line in lines if line.kind == "duplicate" and line.other]
        wanted = {portable(text) for cell in cells for text in unescape_cell(cell)}
        self._rows: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for row in range(len(images) if wanted else 0):
            if (key := portable(name := printable(images.name(row)))) in wanted:
                self._rows[key].append((row, name))

    def person(self, line: _Line, cell: str) -> int:
        labels = self.people.matching(cell)
        if len(labels) > 1:
            names = " or ".join("'" + self.people.names[label] for label in labels[:5])
            raise _fault(self._path, line, f"{cell!r} could be several people; write {names}")
        if not labels:
            raise self._unknown(line, "person", cell)
        if line.checksums and has_changed(line.checksums, self._checksums.of_person(labels[0])):
            raise self._changed(line, f"the images of {cell!r} have changed since the audit")
        return labels[0]

    def row(self, line: _Line) -> int:
        if not (rows := self._named(line.image)):
            raise self._unknown(line, "image", line.image)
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
        self._check_unchanged(line, line.image, rows)
        return rows[0]

    def check_copy(self, line: _Line, row: int) -> None:
        """Refuse to drop a copy if the picture that it repeats is gone or has changed."""
        if not (kept := self._named(line.other)):
            raise self._changed(line, f"{line.other!r}, which was to stay, is not in the source")
        if line.checksums is not None:
            self._check_unchanged(line, line.other, kept)
        elif line.row:  # An audit of format 1 wrote this row, so only the pictures can tell.
            least = min(_LEAST_LIKENESS, parse_number(line.score) or 1)
            if all(_likeness(self._images, row, each) < least for each in kept):
                problem = (
                    f"{line.image!r} no longer looks like a copy of {line.other!r} (to drop it "
                    "all the same, blank `other`)"
                )
                raise self._changed(line, problem)

    def _named(self, cell: str) -> list[int]:
        for text in unescape_cell(cell):
            if alike := self._rows.get(portable(text)):
                return [row for row, name in alike if name == text] or [row for row, _ in alike]
        return []

    def _check_unchanged(self, line: _Line, cell: str, rows: list[int]) -> None:
        stored = line.checksums
        if stored and all(has_changed(stored, self._checksums.of_image(row)) for row in rows):
            raise self._changed(line, f"{cell!r} has changed since the audit")

    def _changed(self, line: _Line, problem: str) -> UserError:
        return UserError(
            f"{self._path}, line {line.number}: {problem}. Give the source as it was audited, "
            "run `audit` again, or remove that row."
        )

    def _unknown(self, line: _Line, what: str, cell: str) -> UserError:
        if "?" in cell or not cell.isascii():
            hint = "If its letters were lost, save the file as CSV (UTF-8)"
        else:
            hint = "If a spreadsheet made a number or a date of it, retype it after an apostrophe"
        return UserError(
            f"{self._path}, line {line.number}: {self._images.path} has no {what} {cell!r}. Give "
            f"the source that was audited, or remove the row. {hint}."
        )
