"""Several sources as one list of images, with their people kept apart."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from oneflow_face.data.datasets.census import count_labels, positions_in
from oneflow_face.data.datasets.source import Source


class Catalogue:
    """Rows run through the sources in order. A person is one label of one source."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._first_rows = np.array([0, *accumulate(map(len, sources))])
        used = [count_labels(source.labels)[0] for source in sources]
        self._first_people = np.array([0, *accumulate(map(len, used))])
        self.source_labels = np.concatenate(used)
        """For each person, the label in their source."""
        self.people = np.concatenate(
            [
                positions_in(labels, source.labels) + np.int32(first)
                for source, labels, first in zip(sources, used, self._first_people, strict=False)
            ]
        )
        """For each row, its person."""
        lengths = [source.lengths for source in sources if source.lengths is not None]
        self.lengths = lengths[0] if len(lengths) == 1 else np.concatenate(lengths)

    def read(self, rows: np.ndarray) -> list[bytes]:
        if len(self.sources) == 1:
            return self.sources[0].read(rows)
        owners = np.searchsorted(self._first_rows, rows, side="right") - 1
        images = {
            owner: iter(self.sources[owner].read(rows[owners == owner] - self._first_rows[owner]))
            for owner in np.unique(owners).tolist()
        }
        return [next(images[owner]) for owner in owners.tolist()]

    def identify(self, people: np.ndarray) -> list[tuple[str, Source]]:
        """Each person's name, or failing that their old label, and their source."""
        owners = np.searchsorted(self._first_people, people, side="right") - 1
        sources = (self.sources[owner] for owner in owners.tolist())
        return [
            ((source.names or {}).get(label, str(label)), source)
            for source, label in zip(sources, self.source_labels[people].tolist(), strict=True)
        ]
