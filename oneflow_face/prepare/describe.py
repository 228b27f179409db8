"""The facts that `inspect` gives about a dataset or a pair set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.census import count_labels
from oneflow_face.data.datasets.examine import examine
from oneflow_face.data.datasets.source import Source
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.pairs import PairSet
from oneflow_face.data.images.decode import decode, image_shape
from oneflow_face.prepare.sheet import write_sheet

_SAMPLED_IMAGES = 1000
_SHEET_PEOPLE, _SHEET_IMAGES = 25, 4
_EXAMPLES = 10


def describe_dataset(source: Source, verify: bool, sheet: Path | None) -> dict[str, Any]:
    used, counts = count_labels(source.labels)
    facts = {
        "kind": source.kind,
        "images": len(source),
        "classes": len(used),
        "num_classes": int(used[-1]) + 1,
        "images_per_class": _spread(counts),
        "classes_with_one_image": int(np.count_nonzero(counts == 1)),
        "unused_labels": int(used[-1]) + 1 - len(used),
        "label_gaps": _gaps(used),
    }
    if source.kind == "RecordIO":
        facts["metadata_records"] = source.metadata_records
    if source.part_counts:
        facts |= {"parts": len(source.part_counts), "images_per_part": _spread(source.part_counts)}
    facts["pair_sets"] = [path.stem for path in source.pair_sets]
    facts["skipped"] = [entry._asdict() for entry in source.skipped]
    if sheet:
        rows = _some_of_each(source.labels, used)
        names = source.names or {}
        captions = [f"{label} {names.get(label, '')}" for label in source.labels[rows].tolist()]
        _draw(sheet, source, rows, captions)
    return facts | _describe_images(source, verify)


def describe_pairs(path: Path, pairs: PairSet, verify: bool, sheet: Path | None) -> dict[str, Any]:
    source = Source(
        path,
        "pair set",
        labels=np.repeat(pairs.same, 2),
        read=lambda rows: [bytes(pairs.images[row]) for row in rows.tolist()],
        locate=lambda row: f"{path}, image {row}",
    )
    if sheet:
        kinds = (np.flatnonzero(pairs.same == same) for same in (True, False))
        shown = [int(kind[at]) for kind in kinds for at in _evenly(len(kind), _SHEET_PEOPLE)]
        rows = [2 * pair + side for pair in shown for side in (0, 1)]
        captions = [f"{row // 2} {'same' if source.labels[row] else 'different'}" for row in rows]
        _draw(sheet, source, rows, captions)
    facts = {
        "kind": source.kind,
        "images": len(source),
        "classes": None,
        "pairs": len(pairs.same),
        "matching": int(np.count_nonzero(pairs.same)),
    }
    return facts | _describe_images(source, verify)


def _describe_images(source: Source, verify: bool) -> dict[str, Any]:
    """Decode everything, or read the headers of a sample."""

    def measure(row: int, image: bytes) -> tuple[str, int]:
        height, width = decode(image).shape[:2] if verify else image_shape(image)
        return f"{width}x{height}", len(image)

    rows = range(len(source)) if verify else _evenly(len(source), _SAMPLED_IMAGES)
    sizes: Counter[str] = Counter()
    unreadable, total = [], 0
    for result in examine(source, rows, measure, "Checking images"):
        if isinstance(result, Skipped):
            unreadable.append(result._asdict())
        else:
            sizes[result[0]] += 1
            total += result[1]
    return {
        "images_examined": len(rows),
        "sizes": dict(sizes.most_common(_EXAMPLES)),
        "distinct_sizes": len(sizes),
        "mean_image_bytes": total // max(sizes.total(), 1),
        "verified": verify,
        "unreadable": unreadable,
    }


def _draw(sheet: Path, source: Source, rows: Sequence[int], captions: Sequence[str]) -> None:
    found = examine(source, rows, lambda row, image: image, "Drawing")
    write_sheet(sheet, [b"" if isinstance(image, Skipped) else image for image in found], captions)


def _some_of_each(labels: np.ndarray, used: np.ndarray) -> list[int]:
    """A few images each of evenly spread people, side by side, so that wrong labels show."""
    people = used[_evenly(len(used), _SHEET_PEOPLE)].tolist()
    return [int(row) for one in people for row in np.flatnonzero(labels == one)[:_SHEET_IMAGES]]


def _evenly(count: int, most: int) -> list[int]:
    return [at * count // min(count, most) for at in range(min(count, most))]


def _spread(counts: Sequence[int] | np.ndarray) -> dict[str, float]:
    return {
        "min": int(np.min(counts)),
        "median": float(np.median(counts)),
        "max": int(np.max(counts)),
    }


def _gaps(used: np.ndarray) -> list[list[int]]:
    """The first few runs of unused labels, as [first, last]."""
    edges = np.append(-1, used)
    wide = np.flatnonzero(np.diff(edges) > 1)[:_EXAMPLES]
    return [[int(edges[at]) + 1, int(edges[at + 1]) - 1] for at in wide]
