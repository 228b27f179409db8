"""Error rates for each of the user's own groups, at one threshold.

A pair belongs to a group when both of its images do, and a 1:N search when its probe does.
"""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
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
from oneflow_face.evaluation.stats.intervals import TOO_FEW
from oneflow_face.evaluation.stats.trials import RATES, Trials

log = logging.getLogger(__name__)

MAX_GROUPS = 250
"""In one column. More are names, notes or measurements."""
_MAX_BYTES = 1 << 30
_TITLE_ROWS = 5
_IMAGE_HEADINGS = ("image", "path", "file", "filename", "imagepath", "filepath", "photo")
_KEY_HEADINGS = (*_IMAGE_HEADINGS, "person", "identity", "subject", "personid", "subjectid", "name")
_FORM = "It needs a heading such as `person,region` or `image,lighting`, and a line for each."


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of one set's images."""

    labels: np.ndarray | None
    """None if the set does not say who is who."""
    columns: dict[str, tuple[list[str], np.ndarray]]
    """Each column's groups, and each image's place among them, or -1."""

    def details(
        self,
        within: Callable[[np.ndarray], Trials | None],
        threshold: float,
        scored: np.ndarray,
        rates: tuple[str, str] = RATES,
    ) -> dict[str, Any]:
        """`within` gives the pairs of the images in a mask; on ranks but the first, None."""
        groups: dict[str, dict[str, Any]] = {column: {} for column in self.columns}
        for column, (names, places) in self.columns.items():
            for place, name in enumerate(names):
                if trials := within(places == place):
                    rows = scored[places[scored] == place]
                    people = None if self.labels is None else len(np.unique(self.labels[rows]))
                    sizes = {"people": people, "images": len(rows)}
                    groups[column][name] = _rates(trials, threshold, rates) | sizes
        worst = {}
        for rate in rates:
            found = [
                {"column": column, "group": name, "value": group[rate]}
                for column, named in groups.items()
                for name, group in named.items()
                if group[rate]
            ]
            if found:
                worst[rate] = max(found, key=lambda each: each["value"])
        return {"groups": groups, "worst_groups": worst}

    def of_listed(self, trials: Trials, threshold: float, rates: tuple[str, str]) -> dict[str, Any]:
        assert trials.listing is not None
        sides = trials.listing[2][: 2 if rates == RATES else 1]

        def within(members: np.ndarray) -> Trials:
            return trials.only(np.logical_and.reduce([members[rows] for rows in sides]))

        return self.details(within, threshold, np.flatnonzero(np.bincount(np.hstack(sides))), rates)


def _rates(trials: Trials, threshold: float, names: tuple[str, str]) -> dict[str, Any]:
    counts, rates = trials.errors_at(threshold, names)
    return {
        **{key: rate and rate.value for key, rate in rates.items()},
        **counts,
        "intervals": {key: list(rate.interval() or ()) for key, rate in rates.items() if rate},
        "notes": {key: TOO_FEW for key, rate in rates.items() if not rate},
    }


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
        if plain_heading(self._heading) in _IMAGE_HEADINGS or found.max() < 0 or nameless:
            finder = _Finder(map(images.name, range(len(images))))
            found, owners, kind = self._find(finder), np.arange(len(images)), "images"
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
        if len(unknown := np.flatnonzero(found < 0)):
            line, name = self._lines[unknown[0]]
            log.warning(
                f"{self.path}: {len(unknown):,} lines name {kind} that {images.path} does not "
                f"have. The first is line {line}, {name!r}."
            )
        columns = {}
        for heading, (names, places) in self._columns.items():
            each = self._by_owner(heading, found, places, int(owners.max()) + 1)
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
    """Without the titles above it, which have one cell or come before a row like `person,...`."""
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
            self._exact[name] = place
            self._loose[_loosely(name)] = -1 if _loosely(name) in self._loose else place

    def find(self, name: str) -> int:
        """A path may start further up than the set's own."""
        parts = tidy_path(name).split("/")
        for text in (name, *("/".join(parts[start:]) for start in range(len(parts)))):
            if (place := self._exact.get(text, self._loose.get(_loosely(text), -1))) >= 0:
                return place
        return -1


def _loosely(name: str) -> str:
    name = unescaped(name.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    number = parse_number(name)
    exact = number is not None and abs(number) < 1e15
    return repr(number) if exact else name.casefold().replace("_", " ")


def _numbered(values: list[str]) -> tuple[list[str], np.ndarray]:
    """The groups in order, by their first spelling, and each value's place; -1 for a blank."""
    spellings = {value.casefold(): value for value in reversed(values) if value}
    order = {key: place for place, key in enumerate(natural_order(spellings))}
    places = [order.get(value.casefold(), -1) for value in values]
    return [spellings[key] for key in order], np.array(places, int)
