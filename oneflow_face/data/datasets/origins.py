"""Which source of a merged dataset each person came from. A shared person is the first one's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from oneflow_face.config.source_weights import names_and_weights
from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_label_sources
from oneflow_face.errors import UserError


@dataclass(frozen=True)
class Origins:
    table: Path
    sources: list[str]
    """The paths that `convert` was given, in their order, if they have people of their own."""
    of_people: np.ndarray
    """The index in `sources` of each label that is in use, in ascending order."""

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Add up a value of each person, by source."""
        return np.bincount(self.of_people, values, minlength=len(self.sources))

    def weights(self, items: Sequence[float | str]) -> list[float]:
        """Return the weight of each source, from the items of `source_weights`."""
        given = names_and_weights(items)
        if len(self.sources) == 1:
            raise UserError(
                f"source_weights is set, but {self.table} shows only one source. Merge several "
                "with `convert FIRST SECOND DESTINATION`, or remove source_weights."
            )
        places = [self._find(name) if name else at for at, (name, _) in enumerate(given)]
        if sorted(places) != list(range(len(self.sources))):
            raise UserError(
                f"source_weights needs one weight for each source that has people of its own in "
                f"{self.table}. Those are {', '.join(self.sources)}."
            )
        return [weight for _, (_, weight) in sorted(zip(places, given, strict=True))]

    def _find(self, name: str) -> int:
        """Find a source by its path or its last part, or else by a folder above it."""
        wanted, paths = PurePath(name), [PurePath(source) for source in self.sources]
        found = [
            at
            for at, path in enumerate(paths)
            if path.parts[-len(wanted.parts) :] == wanted.parts or path.name.split(".")[0] == name
        ] or [at for at, path in enumerate(paths) if f"/{wanted}/" in f"/{path}"]
        if len(found) != 1:
            raise UserError(
                f"source_weights names {name!r}, which fits {'several' if found else 'none'} of "
                f"the sources in {self.table}. Those are {', '.join(self.sources)}."
            )
        return found[0]


def read_origins(dataset: OFRecordImages) -> Origins:
    table, used = dataset.root / NAME_MAP, count_labels(dataset.labels)[0]
    indices: dict[str, int] = {}
    of_labels = np.full(dataset.num_classes, -1, np.int32)
    for label, source in read_label_sources(table):
        if 0 <= label < len(of_labels):
            of_labels[label] = indices.setdefault(source, len(indices))
    found = of_labels[used]
    if found.min() < 0:
        raise UserError(
            f"{table} gives no `source` for label {used[found.argmin()]}. `convert` writes that "
            "column when it merges sources, and source_weights needs it."
        )
    # A merge numbers its people source by source, however the table was sorted since.
    present, first_people = np.unique(found, return_index=True)
    in_order, names = present[np.argsort(first_people)], list(indices)
    places = np.zeros(len(names), np.int32)
    places[in_order] = np.arange(len(in_order))
    return Origins(table, [names[index] for index in in_order], places[found])
