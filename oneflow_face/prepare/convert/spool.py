"""Checking and normalising a source's images into one scratch file.

Files are read once, in their own order, and the broken ones are known before labels and splits
are settled.
"""

from array import array
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images, map_images
from oneflow_face.data.datasets.spans import OpenFile
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.images.normalise import normalise


class SpooledImages(Images):
    """The source's sound images, as RGB at `size`."""

    lengths: np.ndarray

    def __init__(self, source: Images, size: int, scratch: Path) -> None:
        def work(row: int, encoded: bytes) -> tuple[bytes, bool]:
            image = normalise(encoded, size, source.landmarks_of(row))
            return image, image is not encoded

        kept, lengths, skipped, self.re_encoded = array("q"), array("i"), list(source.skipped), 0
        with scratch.open("wb") as file:
            results = map_images(source, range(len(source)), work, f"Reading {source.path}")
            for row, result in enumerate(results):
                if isinstance(result, Skipped):
                    skipped.append(result)
                    continue
                kept.append(row)
                lengths.append(file.write(result[0]))
                self.re_encoded += result[1]
        self.path, self.names, self.numbered = source.path, source.names, source.numbered
        self.labels, self.lengths = source.labels[np.asarray(kept)], np.asarray(lengths)
        self.skipped, self._file = skipped, OpenFile(scratch)
        self._starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self._file.read_spans(self._starts[rows], self.lengths[rows])

    def image(self, row: int) -> bytes:
        return self.read(np.array([row]))[0]
