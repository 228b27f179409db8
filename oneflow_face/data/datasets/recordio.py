"""A `.rec` file as a source. The records are the truth; the files beside them are checked."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Reader
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.spans import OpenFile
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_dataset_manifest, read_name_map
from oneflow_face.data.formats.recordio.records import (
    EXACT_LABELS,
    Records,
    read_sample,
    scan_records,
)
from oneflow_face.data.formats.recordio.sidecars import read_class_count, read_offsets
from oneflow_face.errors import UserError
from oneflow_face.system.console import progress

log = logging.getLogger(__name__)


class RecordIOImages(Reader):
    kind = "RecordIO"
    takes = ("unlisted",)

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        if not path.is_dir():
            return path if path.suffix.lower() == ".rec" else None
        if (rec := before_conversion(path)) != path:
            return rec
        recs = sorted(path.glob("[!.]*.[rR][eE][cC]"))
        if len(recs) > 1:
            raise UserError(
                f"{path} has both {recs[0].name} and {recs[1].name}. Name the one to use."
            )
        return recs[0] if recs else None

    @classmethod
    def sidecars(cls, path: Path) -> list[Path]:
        return [path.with_suffix(".idx"), path.with_name("list.txt"), path.with_name(NAME_MAP)]

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        with progress(f"Scanning {path}", path.stat().st_size) as advance:
            records = scan_records(path, advance)
        if not len(records.labels):
            raise UserError(f"{path} holds no images. Download or copy it again.")
        self.path, self.labels, self.lengths = path, records.labels, records.lengths
        self.packed = path
        self.metadata_records = len(records.metadata)
        self._records, self._file = records, OpenFile(path)
        if (idx := path.with_suffix(".idx")).is_file():
            _check_idx(idx, path, records)
        _check_classes(path, self.num_classes)

    def image(self, row: int) -> bytes:
        return self.read(np.array([row]))[0]

    def read(self, rows: np.ndarray) -> list[bytes]:
        starts, heads = self._records.starts[rows], self._records.heads[rows]
        images = self._file.read_spans(starts + heads, self._records.lengths[rows])
        for row in np.flatnonzero(heads == 0):
            with self.path.open("rb") as file:
                images[row] = read_sample(file, int(starts[row]))[2]
        return images

    def locate(self, row: int) -> str:
        return f"{self.path}, offset {self._records.starts[row]}"

    @cached_property
    def names(self) -> Mapping[int, str]:
        # After a conversion into the source's own folder, the map there belongs to the parts.
        owners = read_dataset_manifest(self.root).get("files", [self.path.name])
        name_map = self.root / NAME_MAP
        return (self.path.name in owners and name_map.is_file() and read_name_map(name_map)) or {}


def before_conversion(folder: Path) -> Path:
    """The `train.rec` that a conversion into its own folder starts from, or else the folder."""
    return rec if (rec := folder / "train.rec").is_file() else folder


def _check_idx(idx: Path, path: Path, records: Records) -> None:
    """The `.idx` is the only witness of a `.rec` that was cut between two records."""
    listed = read_offsets(idx)
    listed.sort()
    listed = listed[~_among(listed, records.metadata)]
    if np.array_equal(listed, records.starts):
        return
    strays = listed[~_among(listed, records.starts)]
    if len(strays):
        size = path.stat().st_size
        problem = (
            f"{path} ends at {size}. The .rec is truncated; download or copy it again"
            if strays[0] >= size
            else f"no record of {path} starts there. The .idx is damaged or belongs to another "
            "dataset; replace or remove it"
        )
        raise UserError(f"{idx} lists a record at offset {strays[0]}, but {problem}.")
    if unlisted := np.count_nonzero(~_among(records.starts, listed)):
        log.warning("%s leaves out %d images of %s. All are used.", idx, unlisted, path.name)


def _among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin` without its sorted copies of both arrays."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _check_classes(path: Path, classes: int) -> None:
    if classes > EXACT_LABELS + 1:
        log.warning(
            "%s has labels above %d, which float32 rounds: neighbouring people may share one.",
            *(path, EXACT_LABELS),
        )
    if not (facts := path.with_name("property")).is_file():
        return
    declared = read_class_count(facts)
    if declared is None:
        log.warning("%s has no line of classes,height,width. It is not used.", facts)
    elif declared != classes:
        log.warning(
            "%s declares %d classes, but the labels run to %d. The labels are used.",
            *(facts, declared, classes - 1),
        )
