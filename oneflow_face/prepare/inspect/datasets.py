"""Describe and verify a dataset or a pair set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.containers import ParquetImages
from oneflow_face.data.datasets.images import EncodedImages, Images, count_labels, map_images
from oneflow_face.data.datasets.list_images import ListImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.pairs import read_pair_set
from oneflow_face.data.images.decode import decode, image_shape
from oneflow_face.prepare.inspect.sheet import write_sheet

_SAMPLED_IMAGES = 1000
_SHEET_PEOPLE, _SHEET_IMAGES = 25, 4
_EXAMPLES = 10


def describe_dataset(images: Images, verify: bool, sheet: Path | None) -> dict[str, Any]:
    used, counts = count_labels(images.labels)
    facts = {
        "kind": images.kind,
        "images": len(images),
        "classes": len(used),
        "num_classes": int(used[-1]) + 1,
        "images_per_class": _spread(counts),
        "classes_with_one_image": int(np.count_nonzero(counts == 1)),
        "unused_labels": int(used[-1]) + 1 - len(used),
        "label_gaps": _gaps(used),
    }
    if isinstance(images, RecordIOImages):
        facts["metadata_records"] = images.metadata_records
    if isinstance(images, OFRecordImages):
        facts |= {"parts": len(images.parts), "images_per_part": _spread(images.index.counts)}
    if isinstance(images, ListImages | ParquetImages):
        facts["label_column"] = images.label_column
    facts["pair_sets"] = [path.stem for path in images.pair_sets]
    facts["skipped"] = [entry._asdict() for entry in images.skipped]
    if sheet:
        rows = _some_of_each(images.labels, used)
        captions = [f"{label} {images.names.get(label, '')}" for label in images.labels[rows]]
        write_sheet(sheet, images, rows, captions)
    return facts | _describe_images(images, verify)


def describe_pairs(path: Path, verify: bool, sheet: Path | None) -> dict[str, Any]:
    pairs = read_pair_set(path)
    images = EncodedImages(path, pairs.images)
    if sheet:
        kinds = (np.flatnonzero(pairs.same == same) for same in (True, False))
        shown = [int(kind[at]) for kind in kinds for at in _evenly(len(kind), _SHEET_PEOPLE)]
        rows = [2 * pair + side for pair in shown for side in (0, 1)]
        captions = [f"{row // 2} {'same' if pairs.same[row // 2] else 'different'}" for row in rows]
        write_sheet(sheet, images, rows, captions)
    facts = {
        "kind": "pair set",
        "images": len(images),
        "classes": None,
        "pairs": len(pairs.same),
        "matching": int(np.count_nonzero(pairs.same)),
    }
    return facts | _describe_images(images, verify)


def _describe_images(images: Images, verify: bool) -> dict[str, Any]:
    """Decode every image with `verify`, and otherwise read the headers of a sample."""

    def measure(row: int, image: bytes) -> tuple[str, int]:
        height, width = decode(image).shape[:2] if verify else image_shape(image)
        return f"{width}x{height}", len(image)

    rows = range(len(images)) if verify else _evenly(len(images), _SAMPLED_IMAGES)
    sizes: Counter[str] = Counter()
    unreadable, total = [], 0
    for result in map_images(images, rows, measure, "Checking images"):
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


def _some_of_each(labels: np.ndarray, used: np.ndarray) -> list[int]:
    """Pick a few rows each of evenly spread people. Side by side, they show wrong labels."""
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
    """List the first few runs of unused labels, each as [first, last]."""
    edges = np.append(-1, used)
    wide = np.flatnonzero(np.diff(edges) > 1)[:_EXAMPLES]
    return [[int(edges[at]) + 1, int(edges[at + 1]) - 1] for at in wide]
