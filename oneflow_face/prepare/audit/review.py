"""`review.html`: the findings' pictures, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.decode import decode_into
from oneflow_face.data.images.file import ImageError
from oneflow_face.pages.charts import Axis, Chart, axis_over, outline, short
from oneflow_face.pages.page import THUMBNAIL, thumbnail, write_page
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.store import Store

MOST_SHOWN = 150
"""The most findings of one kind. At four pictures of 3 KB each, a page stays under 10 MB."""

_MOST_WEIGHED = 1000

Picture = tuple[str | None, str]


@dataclass(frozen=True)
class _Card:
    line: int
    score: float
    note: str
    sides: list[tuple[str, list[Picture]]]
    """The groups of pictures, each with its heading."""


def write_review(
    path: Path,
    found: Sequence[Found],
    sets: Sequence[Images],
    stores: Sequence[Store],
    *,
    model: str,
    command: str,
) -> None:
    """Write the page. `sets` and `stores` hold the source and then the `--against` sets."""

    @cache
    def picture(number: int, row: int) -> Picture:
        return _thumbnail(sets[number], row), sets[number].name(row)

    def name(number: int, label: int) -> str:
        return sets[number].names.get(label, str(label))

    def person(number: int, label: int, most: int, but: int | None = None) -> list[Picture]:
        rows = [row for row in _typical(stores[number], label) if row != but]
        return [picture(number, row) for row in rows[:most]]

    def sides(kind: str, one: Finding) -> list[tuple[str, list[Picture]]]:
        own, other = name(0, one.person), one.other or 0
        if one.row is None:
            theirs = name(one.other_set, other)
            alias = kind == "alias"
            verb = "Review" if one.for_review else "Merge" if alias else "Drop"
            return [
                (f"{verb} {own}", person(0, one.person, 2)),
                (
                    f"{'and' if one.for_review else 'into'} {theirs}"
                    if alias
                    else f"in {sets[one.other_set].path.name}",
                    person(one.other_set, other, 2),
                ),
            ]
        shown = [("Review" if one.for_review else "Drop", [picture(0, one.row)])]
        if kind == "duplicate":
            return [*shown, ("The same as" if one.for_review else "Keep", [picture(0, other)])]
        most = 2 if kind == "outlier" and one.other is None else 1
        if rest := person(0, one.person, most, one.row):
            shown.append((f"Filed under {own}", rest))
        if one.other is not None:
            shown.append((f"Looks like {name(0, other)}", person(0, other, 1)))
        return shown

    sections, line = [], 2
    for each in found:
        count = len(each.findings)
        # Findings are taken evenly down the list, to show where they stop being right.
        chosen = np.linspace(0, count - 1, min(count, MOST_SHOWN)).round().astype(int).tolist()
        cards = [
            _Card(line + at, one.score, one.note, sides(each.kind, one))
            for at, one in ((at, each.findings[at]) for at in chosen)
        ]
        sections.append((each, cards, _chart(each)))
        line += count
    write_page(
        path,
        __package__,
        "review.html",
        sections=sections,
        model=model,
        command=command,
        source=sets[0].path,
        images=len(sets[0]),
        people=len(stores[0].labels),
    )


def _typical(store: Store, label: int) -> list[int]:
    """Return the rows of the three images that are most like the person's other images."""
    person = int(np.searchsorted(store.labels, label))
    places = store.places_of(person)[:_MOST_WEIGHED]
    embeddings = store.embeddings[places].astype(np.float32)
    order = np.argsort(-(embeddings @ embeddings.sum(axis=0)), kind="stable")
    return store.rows[places[order[:3]]].tolist()


def _thumbnail(images: Images, row: int) -> str | None:
    """Show what the model saw, or the whole photo if no face was found in it."""
    pixels = np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8)
    try:
        images.load(row, pixels)
    except ImageError:
        try:
            decode_into(images.image(row), pixels)
        except ImageError:
            return None
    return thumbnail(pixels)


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
