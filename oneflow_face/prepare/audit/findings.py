"""What an audit finds, and `findings.csv`."""

import csv
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.prepare.audit.cells import People, as_cell, spelt

log = logging.getLogger(__name__)

KINDS = ("duplicate", "outlier", "alias", "overlap", "quality")
COLUMNS = ("kind", "action", "person", "image", "other", "score", "note", "row")

_SPREADSHEET_ROWS = 1 << 20


class Finding(NamedTuple):
    score: float
    person: int
    """A label."""
    row: int | None = None
    """None if the finding is about the whole person."""
    other: int | None = None
    """A duplicate's original row, or else a label."""
    other_set: int = 0
    """Whose label that is: 0 for the source, and from 1 for the sets that it is held against."""
    note: str = ""


@dataclass(frozen=True)
class Found:
    """The findings of one kind, the surest first."""

    kind: str
    findings: list[Finding]
    threshold: float | None = None
    sample: np.ndarray | None = None
    """Of the scores that the threshold was applied to."""

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: -finding.score)


def write_findings(path: Path, found: Sequence[Found], sets: Sequence[Images]) -> None:
    """`sets` are the source, and then those that it was held against."""
    rows = list(_rows(found, sets))
    if len(rows) >= _SPREADSHEET_ROWS:
        log.warning(f"A spreadsheet would cut these {len(rows):,} findings short. Use an editor.")
    # Excel takes a file for UTF-8 only if it has the mark, which other readers may trip over.
    plain = all(cell.isascii() for row in rows for cell in row)
    with path.open("w", encoding="utf-8" if plain else "utf-8-sig", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def _rows(found: Sequence[Found], sets: Sequence[Images]) -> Iterator[tuple[str, ...]]:
    people = [People(images) for images in sets]
    wanted = {each.row for one in found for each in one.findings}
    wanted |= {each.other for one in found if one.kind == "duplicate" for each in one.findings}
    # In order, as a packed dataset reads its paths by the block.
    rows = sorted(row for row in wanted if row is not None)
    images = {row: as_cell(spelt(sets[0].name(row))) for row in rows}

    def other(kind: str, finding: Finding) -> str:
        if finding.other is None:
            return ""
        if kind == "duplicate":
            return images[finding.other]
        return people[finding.other_set].cell(finding.other)

    for one in found:
        for each in one.findings:
            yield (
                one.kind,
                "merge" if one.kind == "alias" else "drop",
                people[0].cell(each.person),
                "" if each.row is None else images[each.row],
                other(one.kind, each),
                f"{each.score:.4f}",
                as_cell(
                    spelt(
                        each.note or (f"in {sets[each.other_set].path}" if each.other_set else "")
                    )
                ),
                "" if each.row is None else str(each.row),
            )
