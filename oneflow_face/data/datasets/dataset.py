"""Random access to the images and labels in a folder of OFRecord parts."""

import logging
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.index import Index, open_index
from oneflow_face.data.datasets.parts import find_parts, part_opener
from oneflow_face.data.formats.dataset_folder import NAME_MAP, SPLITS, read_dataset_manifest
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)


class Dataset:
    """Images by position, counted through the parts in order. Any thread may read."""

    def __init__(self, parts: Sequence[Path], index: Index) -> None:
        self.parts = list(parts)
        self.index = index
        self.labels = index.labels
        self.fingerprint = index.fingerprint
        self.root = _root_of(parts[0].parent)
        self._firsts = [0, *accumulate(index.counts)]
        self._open = part_opener(self.parts)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def num_classes(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def names_file(self) -> Path | None:
        """The map from labels to names, if the dataset has one."""
        path = self.root / NAME_MAP
        return path if path.is_file() else None

    def image(self, position: int) -> memoryview:
        return memoryview(self.read(position))

    def read(self, position: int) -> bytes:
        # A read, unlike a mapping, leaves no pages on the process's account, and a part that
        # shrinks gives an error where a mapping would give SIGBUS.
        part = self._open(self._part_of(position))
        length = self.index.lengths.item(position)
        image = os.pread(part.descriptor, length, self.index.offsets.item(position))
        if len(image) < length:
            raise UserError(
                f"{self.locate(position)}: the part has shrunk since it was opened. "
                "Restore it, then start again."
            )
        return image

    def will_need(self, positions: Iterable[int] | np.ndarray) -> None:
        """Ask the kernel to start reading these images. Neighbours make one request."""
        rows = np.unique(np.fromiter(positions, np.int64))
        if not len(rows) or not hasattr(os, "posix_fadvise"):
            return
        parts = np.searchsorted(self._firsts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(parts) > 0))
        firsts, lasts = np.append(0, breaks + 1), rows[np.append(breaks, -1)]
        starts = self.index.offsets[rows[firsts]]
        sizes = self.index.offsets[lasts] + self.index.lengths[lasts] - starts
        for number, start, size in np.column_stack([parts[firsts], starts, sizes]).tolist():
            part = self._open(number)
            # A size of 0 would mean the rest of the file.
            os.posix_fadvise(part.descriptor, start, max(size, 1), os.POSIX_FADV_WILLNEED)

    def locate(self, position: int) -> str:
        part = self._part_of(position)
        record = position - self._firsts[part]
        return f"{self.parts[part]}, record {record}, offset {self.index.offsets[position]}"

    def check_labels(self, num_classes: int) -> None:
        """Refuse a head that has no row for some label."""
        if self.num_classes > num_classes:
            position = int(np.argmax(self.labels >= num_classes))
            raise UserError(
                f"{self.locate(position)}: the label is {self.labels[position]}, but "
                f"num_classes={num_classes} allows only 0 to {num_classes - 1}. Leave num_classes "
                f"unset or raise it to {self.num_classes}, or close gaps between the labels with "
                "`oneflow-face convert --renumber`."
            )

    def _part_of(self, position: int) -> int:
        return bisect_right(self._firsts, position) - 1


def open_dataset(
    path: str | Path, prefix: str = "part-", suffix_length: int | None = None
) -> Dataset:
    """Open the folder that `convert` wrote, or any folder of parts."""
    parts = find_parts(Path(path).expanduser(), prefix, suffix_length)
    dataset = Dataset(parts, open_index(parts))
    folder = parts[0].parent
    if not len(dataset):
        raise UserError(f"The parts in {folder} are all empty. Convert or copy them again.")
    written = read_dataset_manifest(dataset.root).get("splits", {}).get(folder.name, {})
    if written.get("images", len(dataset)) != len(dataset):
        log.warning(
            "%s holds %d images in %d parts, but was written with %s in %s. Unless you changed "
            "it, a part is missing or cut short.",
            *(folder, len(dataset), len(parts), written["images"], written.get("parts")),
        )
    return dataset


def _root_of(folder: Path) -> Path:
    if folder.name in ("", ".."):
        folder = folder.resolve()
    if folder.name not in SPLITS:
        return folder
    # The old shuffling converter, used as its README says, writes DEST/train/train.
    nested = folder.name == folder.parent.name == "train" and not read_dataset_manifest(
        folder.parent
    )
    return folder.parent.parent if nested else folder.parent
