"""Join several sources into one sequence of rows, and decide who in them is the same person."""

import logging
import os
import posixpath
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, combinations
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels, positions_in
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.data.datasets.people import is_number, name_key
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.dataset_folder import read_dataset_manifest
from oneflow_face.data.formats.recordio.records import EXACT_LABELS
from oneflow_face.data.formats.source_paths import paths_file, read_paths
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 8192
_PATHS_AT_ONCE = 1 << 20


def check_merge(sources: Sequence[Images], options: SourceOptions) -> None:
    """Refuse a merge in which it is unclear which labels are the same person."""
    if len(sources) < 2:
        return
    owners: dict[str, Images] = {}
    shared: dict[str, str] = {}
    for source in sources:
        labels = count_labels(source.labels)[0].tolist()
        # In a merge, --shared-names answers another question, so it cannot vouch for these labels.
        if isinstance(source, RecordIOImages) and labels[-1] > EXACT_LABELS:
            raise UserError(
                f"{source.path} has labels above {EXACT_LABELS:,}, which RecordIO's float32 "
                "rounds, so neighbouring people may share one. If each label is still one person, "
                "convert it by itself with --shared-names merge, and merge the result."
            )
        names = [name for label in labels if (name := _real_name(source, label))]
        if len(labels) == 1 and source.numbered and not names:
            raise UserError(
                f"Every image of {source.path} has the label {labels[0]}, and no name, so its "
                "labels are probably kept elsewhere. Restore the list that came with it, or, if it "
                "is one person, name them in a classes.csv with the columns label,name."
            )
        if len(names) < len(labels):
            log.info("The people of %s who have only a number are kept apart.", source.path)
        for name in names:
            if (owner := owners.setdefault(key := name_key(name), source)) is not source:
                shared.setdefault(key, f"{name!r} in {owner.path} and {source.path}")
    if shared and not options.shared_names:
        raise UndecidedError(
            f"The sources share {len(shared):,} of their names, such as "
            f"{next(iter(shared.values()))}. Add --shared-names merge if a name is one person in "
            "all of them, or --shared-names apart if they are different people."
        )
    for source in sources:
        for path, name in _held_out_folders(source):
            if (owner := owners.get(name_key(name), source)) is not source:
                raise UserError(
                    f"{path} holds {name!r} out of training, but {owner.path} has that name too. "
                    "Merge the original sources and split them once, or remove that pair set."
                )


def _held_out_folders(source: Images) -> Iterator[tuple[Path, str]]:
    """Yield the pair sets that `--split` made, with each folder that their images came from."""
    splits = read_dataset_manifest(source.root).get("splits", {})
    for path in source.pair_sets:
        if path.stem in splits and paths_file(path).is_file():
            from oneflow_face.data.formats.pairs import read_pair_set  # Slow to load.

            files = read_paths(path, [len(image) for image in read_pair_set(path).images]) or ()
            for folder in sorted({posixpath.dirname(files[at]) for at in range(len(files))}):
                # The name may start below a source's own folder, and end above a video's.
                parts = folder.split("/")
                for start, stop in combinations(range(len(parts) + 1), 2):
                    yield path, "/".join(parts[start:stop])


def _real_name(source: Images, label: int) -> str:
    """Return a label's name, or nothing for a mere number, which no other source shares."""
    name = source.names.get(label, "")
    return "" if is_number(name) else name


class MergedSources:
    """Numbers the rows and the people of all sources in order. A person is one source's label.

    With `merge_names`, people who share a name become the first of them.
    """

    def __init__(self, sources: Sequence[Images], *, merge_names: bool = False) -> None:
        self.sources = sources
        self._first_rows = np.array([0, *accumulate(map(len, sources))])
        used = [count_labels(source.labels)[0] for source in sources]
        self._first_people = np.array([0, *accumulate(map(len, used))])
        self.source_labels = np.concatenate(used)
        """The label that each person has in their own source."""
        self.people = np.concatenate(
            [
                positions_in(labels, source.labels) + np.int32(first)
                for source, labels, first in zip(sources, used, self._first_people, strict=False)
            ]
        )
        """The person of each row."""
        if merge_names:
            self.people = self.namesakes[self.people]
        lengths = [source.lengths for source in sources if source.lengths is not None]
        self.lengths = lengths[0] if len(lengths) == 1 else np.concatenate(lengths)

    @cached_property
    def namesakes(self) -> np.ndarray:
        """Map each person to the first person of the same name, who is usually that person."""
        firsts: dict[str, int] = {}
        found = np.arange(len(self.source_labels), dtype=np.int32)
        for source, start, stop in zip(
            self.sources, self._first_people, self._first_people[1:], strict=False
        ):
            for person in range(start, stop) if source.names else ():
                if name := _real_name(source, self.source_labels.item(person)):
                    found[person] = firsts.setdefault(name_key(name), person)
        return found

    def read(self, rows: np.ndarray) -> list[bytes]:
        if len(self.sources) == 1:
            return self.sources[0].read(rows)
        owners = np.searchsorted(self._first_rows, rows, side="right") - 1
        images = {
            owner: iter(self.sources[owner].read(rows[owners == owner] - self._first_rows[owner]))
            for owner in np.unique(owners).tolist()
        }
        return [next(images[owner]) for owner in owners.tolist()]

    def chunks(self, rows: np.ndarray) -> Iterator[slice]:
        """Cut `rows` into slices whose images take a few megabytes together."""
        start = 0
        while start < len(rows):
            ends = np.cumsum(self.lengths[rows[start : start + _CHUNK_ROWS]], dtype=np.int64)
            stop = start + max(1, int(np.searchsorted(ends, _CHUNK_BYTES)))
            yield slice(start, stop)
            start = stop

    def locate(self, row: int) -> str:
        owner = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        return self.sources[owner].locate(row - int(self._first_rows[owner]))

    def source_paths(self, rows: np.ndarray, folders: Sequence[Path]) -> Iterator[str]:
        """Yield each row's original file, relative to the common parent of the `folders`."""
        common = os.path.commonpath([os.path.abspath(folder) for folder in folders])  # noqa: PTH100
        below = [os.path.relpath(folder, common) for folder in folders]
        prefixes = ["" if prefix == "." else prefix for prefix in below]
        for start in range(0, len(rows), _PATHS_AT_ONCE):
            # Stored paths are read by the block, so neighbours are asked for together.
            wanted, places = np.unique(rows[start : start + _PATHS_AT_ONCE], return_inverse=True)
            bounds, found = np.searchsorted(wanted, self._first_rows), list[str]()
            for at, (source, prefix) in enumerate(zip(self.sources, prefixes, strict=True)):
                own = wanted[bounds[at] : bounds[at + 1]] - self._first_rows[at]
                paths = map(source.source_path, own.tolist())
                found += (
                    (path and posixpath.join(prefix, path) for path in paths) if prefix else paths
                )
            yield from map(found.__getitem__, places.tolist())

    def identify(self, people: np.ndarray) -> list[tuple[str, Images]]:
        """Return each person's name and source. The old label stands in for a missing name."""
        owners = np.searchsorted(self._first_people, people, side="right") - 1
        sources = (self.sources[owner] for owner in owners.tolist())
        return [
            (source.names.get(label, str(label)), source)
            for source, label in zip(sources, self.source_labels[people].tolist(), strict=True)
        ]
