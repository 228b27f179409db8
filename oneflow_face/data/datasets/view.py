"""A subset or a changed view of some images."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images


class ImagesView(Images):
    """Some `rows` of a `source`, or all of them. Every question is passed on to the source.

    A subclass overrides only what it changes. Assigning to `labels` or `names` relabels the view.
    `image`, `read`, `photo` and `load` each go to the source, so a view that changes the pixels
    must override every one of them that its callers use.
    """

    def __init__(self, source: Images, rows: np.ndarray | None = None) -> None:
        self.source, self.rows = source, rows
        self.kind, self.packed, self.skipped = source.kind, source.packed, source.skipped
        self.numbered, self.knows_people = source.numbered, source.knows_people
        self.meant_whole, self.has_boxes = source.meant_whole, source.has_boxes
        self.metadata_records, self.load_threads = source.metadata_records, source.load_threads
        self.labels = self._select(source.labels)
        self.lengths = None if source.lengths is None else self._select(source.lengths)
        self.landmarks = None if source.landmarks is None else self._select(source.landmarks)

    def _select(self, column: np.ndarray) -> np.ndarray:
        return column if self.rows is None else column[self.rows]

    def source_row(self, row: int) -> int:
        return row if self.rows is None else self.rows.item(row)

    def image(self, row: int) -> bytes:
        return self.source.image(self.source_row(row))

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self.source.read(rows if self.rows is None else self.rows[rows])

    def photo(self, row: int) -> bytes | np.ndarray:
        return self.source.photo(self.source_row(row))

    def load(self, row: int, out: np.ndarray) -> bool:
        return self.source.load(self.source_row(row), out)

    def locate(self, row: int) -> str:
        return self.source.locate(self.source_row(row))

    def describe(self, row: int) -> str:
        return self.source.describe(self.source_row(row))

    def name(self, row: int) -> str:
        return self.source.name(self.source_row(row))

    def source_path(self, row: int) -> str:
        return self.source.source_path(self.source_row(row))

    @property
    def has_paths(self) -> bool:
        return self.source.has_paths

    @cached_property
    def path(self) -> Path:  # type: ignore[override]
        """The source's path. It is read only when asked for, as images in memory have none."""
        return self.source.path

    @cached_property
    def names(self) -> Mapping[int, str]:
        return self.source.names

    @property
    def root(self) -> Path:
        return self.source.root

    @property
    def pair_sets(self) -> list[Path]:
        return self.source.pair_sets
