"""Checking and normalising a source's images into one scratch file.

Files are read once, in their own order, and the broken ones are known before labels and splits
are settled.
"""

from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.examine import examine
from oneflow_face.data.datasets.parts import OpenPart
from oneflow_face.data.datasets.source import Source
from oneflow_face.data.datasets.spans import read_spans
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.images.normalise import normalise


def spool(source: Source, size: int, scratch: Path) -> tuple[Source, int]:
    """The source's sound images as RGB at `size`, and how many had to be encoded anew."""

    def work(row: int, encoded: bytes) -> tuple[bytes, bool]:
        points = None if source.landmarks is None else source.landmarks[row]
        image = normalise(
            encoded, size, None if points is None or np.isnan(points[0, 0]) else points
        )
        return image, image is not encoded

    kept_rows, sizes, skipped, changed = array("q"), array("i"), list(source.skipped), 0
    with scratch.open("wb") as file:
        results = examine(source, range(len(source)), work, f"Reading {source.path}")
        for row, result in enumerate(results):
            if isinstance(result, Skipped):
                skipped.append(result)
                continue
            kept_rows.append(row)
            sizes.append(file.write(result[0]))
            changed += result[1]
    kept, lengths = np.asarray(kept_rows), np.asarray(sizes)
    starts, opened = np.cumsum(lengths, dtype=np.int64) - lengths, OpenPart(scratch)
    spooled = replace(
        source,
        labels=source.labels[kept],
        read=lambda rows: read_spans(opened.descriptor, starts[rows], lengths[rows], scratch),
        locate=lambda row: source.locate(kept[row]),
        lengths=lengths,
        landmarks=None,
        paths=None,
        skipped=skipped,
    )
    return spooled, changed
