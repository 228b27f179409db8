"""Error rates for each of the user's own groups, at one threshold.

A pair belongs to a group when both of its images do, and a 1:N search when its probe does.
"""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.formats.csv_escaping import unescaped
from oneflow_face.data.formats.image_folder import natural_order
from oneflow_face.data.formats.lists.table import (
    Rows,
    Table,
    parse_number,
    plain_heading,
    tidy_path,
)
from oneflow_face.errors import UserError
from oneflow_face.evaluation.stats.trials import RATES, Errors, Trials, errors_json

log = logging.getLogger(__name__)

MAX_GROUPS = 250
"""A column with more values than this holds names, notes or measurements, and no groups."""
_MAX_BYTES = 1 << 30
_TITLE_ROWS = 5
_SEVERAL = -2
_IMAGE_HEADINGS = ("image", "path", "file", "filename", "imagepath", "filepath", "photo")
_KEY_HEADINGS = (*_IMAGE_HEADINGS, "person", "identity", "subject", "personid", "subjectid", "name")
_FORM = "It needs a heading such as `person,region` or `image,lighting`, and a line for each."


@dataclass(frozen=True)
class GroupErrors:
    column: str
    name: str
    people: int | None
    images: int
    errors: Errors


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of one set's images."""

    labels: np.ndarray | None
    """None if the set does not say who is who."""
    columns: dict[str, tuple[list[str], np.ndarray]]
    """For each column, the names of its groups and each image's index into them, or -1."""

    def errors(
        self,
        within: Callable[[np.ndarray], Trials | None],
        threshold: float,
        scored: np.ndarray,
        rate_names: tuple[str, str] = RATES,
    ) -> list[GroupErrors]:
        """Count each group's errors. `scored` has the rows of the images that count.

        `within` takes a mask of images and returns their pairs on rank 0, and None elsewhere.
        """
        found = []
        for column, (names, places) in self.columns.items():
            for place, name in enumerate(names):
                if trials := within(places == place):
                    rows = scored[places[scored] == place]
                    people = None if self.labels is None else len(np.unique(self.labels[rows]))
                    errors = trials.errors_at(threshold, rate_names)
                    found.append(GroupErrors(column, name, people, len(rows), errors))
        return found


def worst_groups(groups: Sequence[GroupErrors]) -> dict[str, GroupErrors]:
    """Return the group with the highest rate of each kind of error, unless that rate is zero."""
    worst = (max(groups, key=lambda group: group.errors[kind].value or 0) for kind in (0, 1))
    return {
        group.errors[kind].key: group
        for kind, group in enumerate(worst if groups else ())
        if group.errors[kind].value
    }


def groups_json(groups: Sequence[GroupErrors]) -> dict[str, Any]:
    columns: dict[str, dict[str, Any]] = {}
    for group in groups:
        columns.setdefault(group.column, {})[group.name] = {
            **errors_json(group.errors),
            "intervals": {
                rate.key: rate.estimate.interval() for rate in group.errors if rate.estimate
            },
            "notes": {rate.key: rate.note for rate in group.errors if rate.note},
            "people": group.people,
            "images": group.images,
        }
    worst = {
        key: {"column": each.column, "group": each.name, "value": errors_json(each.errors)[key]}
        for key, each in worst_groups(groups).items()
    }
    return {"groups": columns, "worst_groups": worst}


class GroupTable:
    """A table with a column of people or images, and others that sort them into groups."""

    def __init__(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 GiB for --groups. Check the path.")
        self.path, table = path, Table(path)
        rows = _from_heading(table.rows)
        headings = list(map(table.spelling, next(rows, (0, []))[1]))
        named = [at for at, heading in enumerate(headings) if heading]
        if not named:
            raise UserError(f"{path} has no two columns. {_FORM}")
        plain = list(map(plain_heading, headings))
        known = [plain.index(word) for word in _KEY_HEADINGS if word in plain]
        key = (known or named)[0]
        self._heading = headings[key]
        self._lines: list[tuple[int, str]] = []
        columns: dict[int, list[str]] = {at: [] for at in named if at != key}
        if repeated := [name for name, n in Counter(filter(None, headings)).items() if n > 1]:
            raise UserError(f"{path} has two columns called {repeated[0]!r}. {_FORM}")
        for line, cells in rows:
            if len(cells) > len(headings):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the heading {len(headings)}. "
                    "Give each column a heading, and quote a cell that holds the separator."
                )
            if cells == headings:
                continue
            cells = [*map(table.spelling, cells), *[""] * (len(headings) - len(cells))]
            self._lines.append((line, cells[key]))
            for at, values in columns.items():
                values.append(cells[at])
        self._columns = {headings[at]: _numbered(values) for at, values in columns.items()}
        for heading, (names, _) in list(self._columns.items()):
            if len(names) > MAX_GROUPS or plain_heading(heading) in _KEY_HEADINGS:
                log.warning(f"{path}: {heading!r}, with {len(names):,} values, makes no groups.")
                del self._columns[heading]
        if not any(names for names, _ in self._columns.values()):
            raise UserError(f"{path} has no column with 1 to {MAX_GROUPS} groups. {_FORM}")

    def of(self, images: Images) -> Groups:
        nameless = not images.knows_people
        used, persons = np.unique(images.labels, return_inverse=True)
        finder = _Finder(images.names.get(label, str(label)) for label in used.tolist())
        found, owners, kind = self._find(finder), persons, "people"
        if plain_heading(self._heading) in _IMAGE_HEADINGS or (found == -1).all() or nameless:
            finder = _Finder(map(images.name, range(len(images))))
            found, owners, kind = self._find(finder), np.arange(len(images)), "images"
        if len(shared := np.flatnonzero(found == _SEVERAL)):
            line, name = self._lines[shared[0]]
            raise UserError(
                f"{self.path}, line {line}: {name!r} could be several {kind} of {images.path}. "
                "Give each its own name in that set, or remove the line."
            )
        if found.max() < 0:
            person = images.names.get(int(used[0]), str(used[0]))
            advice = f"Write people like {person!r} under the heading `person`, or"
            if nameless:
                advice = "That set does not say who is who, so write"
            raise UserError(
                f"{self.path}: its column {self._heading!r} names nothing in {images.path}. "
                f"{advice} images like {images.name(0)!r} under `image`."
            )
        if finder.find(self._heading) >= 0:
            raise UserError(f"{self.path} starts with {self._heading!r}, not a heading. {_FORM}")
        count = int(owners.max()) + 1
        if len(unknown := np.flatnonzero(found < 0)):
            line, name = self._lines[unknown[0]]
            known = len(np.unique(found[found >= 0]))
            # Either may cover a part of the other. If neither does, the names are spelt otherwise.
            if len(unknown) > len(found) / 2 and known < count / 2:
                raise UserError(
                    f"{self.path} names only {known:,} of the {count:,} {kind} of {images.path}, "
                    f"and {len(unknown):,} of its {len(found):,} lines name none of them. The "
                    f"first is line {line}, {name!r}. Spell the names as the set does, or remove "
                    "the lines that are not about this set."
                )
            log.warning(
                f"{self.path}: {len(unknown):,} lines name {kind} that {images.path} does not "
                f"have. The first is line {line}, {name!r}."
            )
        columns = {}
        for heading, (names, places) in self._columns.items():
            each = self._by_owner(heading, found, places, count)
            if missing := int((each < 0).sum()):
                log.warning(f"{self.path}: {missing:,} {kind} have no {heading!r}, and no group.")
            columns[heading] = names, each[owners]
        return Groups(None if nameless else images.labels, columns)

    def _find(self, finder: "_Finder") -> np.ndarray:
        return np.array([finder.find(name) for _, name in self._lines])

    def _by_owner(
        self, heading: str, found: np.ndarray, places: np.ndarray, count: int
    ) -> np.ndarray:
        each, given = np.full(count, -1), np.flatnonzero((found >= 0) & (places >= 0))
        each[found[given]] = places[given]
        if len(clashes := given[each[found[given]] != places[given]]):
            line, name = self._lines[clashes[0]]
            raise UserError(
                f"{self.path}, line {line}: {name!r} has another {heading!r} on another line. "
                "Keep one of them, or list images in place of people."
            )
        return each


def _from_heading(rows: Rows) -> Rows:
    """Skip the title lines, which have one cell or come before a row like `person,...`."""
    top = list(islice(dropwhile(lambda row: sum(map(bool, row[1])) < 2, rows), _TITLE_ROWS))
    known = (at for at, row in enumerate(top) if plain_heading(row[1][0]) in _KEY_HEADINGS)
    return chain(top[next(known, 0) :], rows)


class _Finder:
    """Finds a name as it is, or else as a spreadsheet or a typist may have changed it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int] = {}
        for place, name in enumerate(names):
            name = " ".join(unicodedata.normalize("NFC", name).split())
            self._exact[name] = _SEVERAL if name in self._exact else place
            self._loose[_loosely(name)] = -1 if _loosely(name) in self._loose else place

    def find(self, name: str) -> int:
        """Return the name's index, -1 if nothing has that name, or `_SEVERAL`.

        A path may start in a folder above the set's own.
        """
        parts = tidy_path(name).split("/")
        for text in (name, *("/".join(parts[start:]) for start in range(len(parts)))):
            if (place := self._exact.get(text, self._loose.get(_loosely(text), -1))) != -1:
                return place
        return -1


def _loosely(name: str) -> str:
    name = unescaped(name.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    number = parse_number(name)
    exact = number is not None and abs(number) < 1e15
    return repr(number) if exact else name.casefold().replace("_", " ")


def _numbered(values: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the sorted groups, each as first spelt, and each value's index, or -1 if blank."""
    spellings = {value.casefold(): value for value in reversed(values) if value}
    order = {key: place for place, key in enumerate(natural_order(spellings))}
    places = [order.get(value.casefold(), -1) for value in values]
    return [spellings[key] for key in order], np.array(places, int)
