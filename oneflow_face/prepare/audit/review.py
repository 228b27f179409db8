"""`review.html`: the findings' pictures, and the controls that accept or reject each finding.

The page holds the bytes of `findings.csv`. To save, its script replaces the action cells of the
findings that it shows, so every other byte stays as the audit wrote it.
"""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.file import ImageError
from oneflow_face.data.images.photo import Photo
from oneflow_face.inference.detector import DetectedImages
from oneflow_face.pages.charts import Axis, Chart, axis_over, outline, short
from oneflow_face.pages.page import THUMBNAIL, thumbnail, write_page
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.store import Store
from oneflow_face.system.local_copy import origin_of

MOST_SHOWN = 150
"""The most findings of one kind. Each has up to four crops of 3 KB, and as many photos of 10 KB."""

_MOST_WEIGHED = 1000
_PHOTO_SIDE = 200


class Picture(NamedTuple):
    name: str
    crop: str | None
    """What the model saw, as an image's `src`."""
    photo: str | None
    """The whole photo, if the crop is only a part of it."""


@dataclass(frozen=True)
class _Card:
    finding: Finding
    title: str
    action_cell: range
    """The bytes of `findings.csv` that hold the action."""
    can_move: bool
    sides: list[tuple[str, list[Picture]]]
    """The groups of pictures, each with its heading."""


def write_review(
    path: Path,
    found: Sequence[Found],
    sets: Sequence[Images],
    stores: Sequence[Store],
    *,
    findings: bytes,
    findings_path: Path,
    model: str,
    command: str,
) -> None:
    """Write the page. `sets` and `stores` hold the source and then the `--against` sets.

    `findings` is what `write_findings` made of `found`.
    """

    @cache
    def picture(number: int, row: int) -> Picture:
        return _picture(sets[number], row)

    def name(number: int, label: int) -> str:
        return sets[number].names.get(label, str(label))

    def person(number: int, label: int, most: int, but: int | None = None) -> list[Picture]:
        rows = [row for row in _typical(stores[number], label) if row != but]
        return [picture(number, row) for row in rows[:most]]

    def sides(kind: str, one: Finding) -> list[tuple[str, list[Picture]]]:
        own, other = name(0, one.person), one.other or 0
        if one.row is None:
            heading = f"In {sets[one.other_set].path.name}"
            if kind == "alias":
                heading = f"Merges into {name(0, other)}"
            theirs = person(one.other_set, other, 2)
            return [("This person", person(0, one.person, 2)), (heading, theirs)]
        shown = [("This image", [picture(0, one.row)])]
        if kind == "duplicate":
            return [*shown, ("Is the same as", [picture(0, other)])]
        most = 2 if kind == "outlier" and one.other is None else 1
        if rest := person(0, one.person, most, one.row):
            shown.append((f"Filed under {own}", rest))
        if one.other is not None:
            shown.append((f"Looks like {name(0, other)}", person(0, other, 1)))
        return shown

    # The headings take the first line, and each finding takes one more.
    line_starts = np.flatnonzero(np.frombuffer(findings, np.uint8) == ord("\n")) + 1

    def card(kind: str, one: Finding, place: int) -> _Card:
        start = findings.index(b",", line_starts[place]) + 1
        return _Card(
            finding=one,
            title=name(0, one.person) if one.row is None else sets[0].name(one.row),
            action_cell=range(start, findings.index(b",", start)),
            can_move=kind == "outlier" and one.other is not None,
            sides=sides(kind, one),
        )

    sections, before = [], 0
    for each in found:
        count = len(each.findings)
        # Findings are taken evenly down the list, to show where they stop being right.
        chosen = np.linspace(0, count - 1, min(count, MOST_SHOWN)).round().astype(int).tolist()
        cards = [card(each.kind, each.findings[at], before + at) for at in chosen]
        sections.append((each, cards, _chart(each)))
        before += count
    script = (files(__package__) / "templates" / "review.js").read_text(encoding="utf-8")
    write_page(
        path,
        __package__,
        "review.html",
        sections=sections,
        model=model,
        command=command,
        source=origin_of(sets[0].path),
        images=len(sets[0]),
        people=len(stores[0].labels),
        findings=base64.b64encode(gzip.compress(findings, 6, mtime=0)).decode(),
        findings_hash=hashlib.sha256(findings).hexdigest(),
        findings_path=findings_path,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _typical(store: Store, label: int) -> list[int]:
    """Return the rows of the three images that are most like the person's other images."""
    person = int(np.searchsorted(store.labels, label))
    places = store.places_of(person)[:_MOST_WEIGHED]
    embeddings = store.embeddings[places].astype(np.float32)
    order = np.argsort(-(embeddings @ embeddings.sum(axis=0)), kind="stable")
    return store.rows[places[order[:3]]].tolist()


def _picture(images: Images, row: int) -> Picture:
    crop = photo = None
    pixels = np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8)
    with suppress(ImageError):
        images.load(row, pixels)
        crop = thumbnail(pixels)
    if crop is None or isinstance(images, DetectedImages) or images.landmarks_of(row) is not None:
        with suppress(ImageError):
            whole = Photo(images.photo(row))
            photo = thumbnail(whole.scaled(min(1, _PHOTO_SIDE / max(whole.width, whole.height))))
    return Picture(images.name(row), crop, photo)


def _chart(found: Found) -> Chart | None:
    if found.threshold is None or found.sample is None or not len(found.sample):
        return None
    scores = [*found.sample.tolist(), found.threshold]
    x = axis_over(min(scores), max(scores))
    counts, edges = np.histogram(found.sample, 50, (x.low, x.high))
    # The findings are a thin tail, which only a logarithmic axis shows. Its 0 stands for none.
    heights = np.where(counts > 0, np.log10(np.maximum(counts, 1)) + 1, 0)
    top = int(heights.max()) + 1
    y = Axis(0, top, range(top + 1), lambda height: short(10 ** (height - 1) if height else 0))
    mark = found.threshold, f"threshold {found.threshold:.3f}"
    return Chart(found.kind, [outline(heights, edges)], x, y, "score", mark)
