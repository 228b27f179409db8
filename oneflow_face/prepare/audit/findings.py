"""What an audit finds, and `findings.csv`."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.prepare.audit.checksums import Checksums
from oneflow_face.prepare.audit.csv_names import PersonNames, escape_cell, printable

KINDS = ("duplicate", "outlier", "alias", "overlap", "quality")
COLUMNS = ("kind", "action", "person", "image", "other", "score", "note", "row", "checksums")
HAS_END_ROW, END = "has_end_row", "end"
"""A file too long for a spreadsheet gets this heading and last row, which show if it was cut."""

_SPREADSHEET_ROWS = 1 << 20


class Finding(NamedTuple):
    score: float
    person: int
    """The label that the image is filed under, or that the finding is about."""
    row: int | None = None
    """None if the finding is about the whole person."""
    other: int | None = None
    """For a duplicate, the row of its original. For other kinds, the other person's label."""
    other_set: int = 0
    """The set that `other` belongs to: 0 is the source, and the `--against` sets count from 1."""
    note: str = ""
    for_review: bool = False
    """Whether the row starts without an action, as only the user can say what is right."""


@dataclass(frozen=True)
class Found:
    """The findings of one kind, the surest first."""

    kind: str
    findings: list[Finding]
    threshold: float | None = None
    sample: np.ndarray | None = None
    """A sample of the scores that the threshold was applied to, for the page's histogram."""
    doubt: str = ""
    """Why the threshold cannot be trusted, if it cannot."""

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: -finding.score)

    @property
    def action(self) -> str:
        """The action that accepts a finding of this kind."""
        return "merge" if self.kind == "alias" else "drop"


def write_findings(
    path: Path,
    found: Sequence[Found],
    sets: Sequence[Images],
    hash_of: Callable[[int], int] | None = None,
) -> None:
    """Write `findings.csv`.

    `sets` holds the source and then the `--against` sets. `hash_of` is passed to the source's
    `Checksums`.
    """
    rows = [COLUMNS, *_rows(found, sets, hash_of)]
    if len(rows) > _SPREADSHEET_ROWS:
        rows = [(*COLUMNS, HAS_END_ROW), *rows[1:], (END,)]
    # Excel takes a file for UTF-8 only with a byte order mark, which can trip other readers.
    plain = all(cell.isascii() for row in rows for cell in row)
    with path.open("w", encoding="utf-8" if plain else "utf-8-sig", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _rows(
    found: Sequence[Found], sets: Sequence[Images], hash_of: Callable[[int], int] | None
) -> Iterator[tuple[str, ...]]:
    people = [PersonNames(images) for images in sets]
    checksums = Checksums(sets[0], people[0], hash_of)
    wanted = {each.row for one in found for each in one.findings}
    wanted |= {each.other for one in found if one.kind == "duplicate" for each in one.findings}
    # A packed dataset reads its paths by the block, so the rows are looked up in order.
    rows = sorted(row for row in wanted if row is not None)
    images = {row: escape_cell(printable(sets[0].name(row))) for row in rows}
    image_sums = {row: checksums.of_image(row) for row in rows}

    def other(kind: str, finding: Finding) -> str:
        if finding.other is None:
            return ""
        if kind == "duplicate":
            return images[finding.other]
        return people[finding.other_set].cell(finding.other)

    def sums(kind: str, finding: Finding) -> Iterator[str]:
        yield (
            checksums.of_person(finding.person) if finding.row is None else image_sums[finding.row]
        )
        if finding.other is not None and kind == "duplicate":
            yield image_sums[finding.other]
        elif finding.other is not None and not finding.other_set:
            yield checksums.of_person(finding.other)

    for one in found:
        for each in one.findings:
            note = f"in {sets[each.other_set].path}" if each.other_set else each.note
            yield (
                one.kind,
                "" if each.for_review else one.action,
                people[0].cell(each.person),
                "" if each.row is None else images[each.row],
                other(one.kind, each),
                f"{each.score:.4f}",
                escape_cell(printable(note)),
                "" if each.row is None else str(each.row),
                " ".join(sums(one.kind, each)),
            )
