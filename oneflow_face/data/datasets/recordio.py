"""A `.rec` file as a source. The files beside it are checked against its records."""

import logging
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from oneflow_face.data.datasets.images import Reader, among, sample_rows
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, UndecidedError
from oneflow_face.data.datasets.people import check_depth, label_by_folder
from oneflow_face.data.datasets.spans import OpenFile
from oneflow_face.data.formats.dataset_folder import (
    NAME_MAP,
    read_dataset_manifest,
    read_source_names,
)
from oneflow_face.data.formats.image_folder import PathList, Skipped
from oneflow_face.data.formats.recordio.path_list import PATH_LIST, read_path_list
from oneflow_face.data.formats.recordio.records import (
    EXACT_LABELS,
    Records,
    read_sample,
    scan_records,
)
from oneflow_face.data.formats.recordio.sidecars import read_class_count, read_idx
from oneflow_face.data.formats.source_paths import SourcePaths, read_paths
from oneflow_face.errors import UserError
from oneflow_face.system.console import progress

log = logging.getLogger(__name__)

_PROBES = 200

Rows = TypeVar("Rows", int, np.ndarray)


class RecordIOImages(Reader):
    kind = "RecordIO"

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        for_a_list = ("person_depth", "max_missing") if path.with_name(PATH_LIST).is_file() else ()
        for_a_count = ("max_missing",) if path.with_name("property").is_file() else ()
        return "unlisted", "shared_names", *for_a_list, *for_a_count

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
        return [_idx_of(path), path.with_name(PATH_LIST), path.with_name(NAME_MAP)]

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        with progress(f"Scanning {path}", path.stat().st_size) as advance:
            records = scan_records(path, advance)
        if not len(records.labels):
            raise UserError(f"{path} holds no images. Download or copy it again.")
        self.path = self.packed = path
        self.metadata_records = len(records.metadata)
        self._records, self._file = records, OpenFile(path)
        self.meant_whole = read_dataset_manifest(self.root).get("whole_images") is True
        self._kept: np.ndarray | None = None
        """Each row's place among the records, if some are left out."""
        self._listed: tuple[PathList, np.ndarray] | None = None
        """The paths in `list.txt`, and each record's place among them."""
        self.labels, self.lengths = records.labels, records.lengths
        _check_classes(path, records, options)
        keys = _keys_of(records, idx, path) if (idx := _idx_of(path)).is_file() else None
        if keys is not None and (unlisted := keys < 0).any():
            self._leave_out(unlisted, idx, options)
        path_list = path.with_name(PATH_LIST)
        if path_list.is_file() and records.labels.min() == records.labels.max():
            self._label_from(path_list, keys, options)

    def _places(self, rows: Rows) -> Rows:
        return rows if self._kept is None else self._kept[rows]

    def _leave_out(self, unlisted: np.ndarray, listing: Path, options: SourceOptions) -> None:
        """Follow `options.unlisted` for the records that `listing` does not have."""
        if unlisted.all() and options.unlisted == "drop":
            raise UserError(f"{listing} lists no image of {self.path}. Replace or remove it.")
        if options.unlisted is None:
            raise UndecidedError(
                f"{listing} leaves out {np.count_nonzero(unlisted):,} of the {len(unlisted):,} "
                f"images of {self.path.name}. Add --unlisted drop if you removed them on purpose, "
                "or --unlisted keep to use them all."
            )
        if options.unlisted == "drop":
            self._kept = kept = np.flatnonzero(~unlisted)
            self.labels, self.lengths = self._records.labels[kept], self._records.lengths[kept]
            self.skipped = [
                Skipped(f"{self.path}, offset {start}", f"not listed in {listing.name}")
                for start in self._records.starts[unlisted].tolist()
            ]

    def _label_from(self, listing: Path, keys: np.ndarray | None, options: SourceOptions) -> None:
        """Take the people from the paths of a list, as the records all have one label."""
        listed_keys, paths = read_path_list(listing)
        if not len(paths):
            return
        if keys is None:
            keys = np.sort(listed_keys)
            if len(keys) != len(self) or keys[-1] - keys[0] >= len(keys):
                raise UserError(
                    f"{listing} names the images of {self.path.name} by key, and without "
                    f"{_idx_of(self.path)} its keys cannot be matched to them. Restore that file."
                )
        order = np.argsort(listed_keys)
        places = order.take(np.searchsorted(listed_keys, keys, sorter=order), mode="clip")
        unlisted = listed_keys[places] != keys
        if (unlisted if self._kept is None else unlisted[self._kept]).any():
            if options.unlisted != "drop":
                raise UndecidedError(
                    f"{listing} has no line, and so no label, for {np.count_nonzero(unlisted):,} "
                    f"images of {self.path.name}. Restore it and the .idx, or add --unlisted drop "
                    "if you removed them on purpose."
                )
            self._leave_out(unlisted, listing, options)
        if (missing := len(paths) - len(keys)) > 0:
            problem = (
                f"{listing} has {len(paths):,} images, but {self.path.name} only {len(keys):,}. "
                "Download or copy it again."
            )
            check_missing(missing, len(paths), options, problem)
        self._listed = paths, places
        if not options.labelled:
            return
        kept_paths = map(self.source_path, range(len(self)))
        sample = [self.source_path(row) for row in sample_rows(len(self), _PROBES)]
        check_depth(sample, listing, options)
        self.labels, self.names = label_by_folder(kept_paths, listing, options)
        self.numbered = False
        log.info("The labels of %s are the %d folders in %s.", self.path, len(self.names), listing)

    def image(self, row: int) -> bytes:
        return self.read(np.array([row]))[0]

    def read(self, rows: np.ndarray) -> list[bytes]:
        places = self._places(rows)
        starts, heads = self._records.starts[places], self._records.heads[places]
        images = self._file.read_spans(starts + heads, self._records.lengths[places])
        for row in np.flatnonzero(heads == 0):
            with self.path.open("rb") as file:
                images[row] = read_sample(file, int(starts[row]))[2]
        return images

    def locate(self, row: int) -> str:
        return f"{self.path}, offset {self._records.starts[self._places(row)]}"

    def source_path(self, row: int) -> str:
        if self._listed is None:
            return super().source_path(self._places(row))
        paths, places = self._listed
        return paths[places[self._places(row)]]

    @property
    def has_paths(self) -> bool:
        return self._listed is not None or super().has_paths

    @cached_property
    def _stored_paths(self) -> SourcePaths | None:
        return read_paths(self.path, self._records.lengths)

    @cached_property
    def names(self) -> Mapping[int, str]:
        return read_source_names(self.root, self.path)


def before_conversion(folder: Path) -> Path:
    """Return the folder's `train.rec` if it has one, and otherwise the folder itself."""
    return rec if (rec := folder / "train.rec").is_file() else folder


def listing_checksums(rec: Path) -> dict[str, int]:
    """Return the CRC-32 of each file that says which records of `rec` are used, by its name."""
    listings = filter(Path.is_file, (_idx_of(rec), rec.with_name(PATH_LIST)))
    return {file.name: zlib.crc32(file.read_bytes()) for file in listings}


def edited_listing(rec: Path, parts_time_ns: int, images: int) -> Path | None:
    """Return the `.idx` or `list.txt` of `rec`, if it has changed since `rec` was converted.

    The parts of that conversion lie beside `rec`, and hold this many `images`.
    """
    manifest, idx = read_dataset_manifest(rec.parent), _idx_of(rec)
    recorded = manifest.get("source_checksums", {})
    for name, checksum in listing_checksums(rec).items() if recorded else ():
        if recorded.get(name, checksum) != checksum:
            return rec.with_name(name)
    # Other writers record no checksums. Copying also makes a file newer, so time is no proof.
    if idx.name in recorded or not idx.is_file() or idx.stat().st_mtime_ns <= parts_time_ns:
        return None
    if len(read_idx(idx)[0]) == images + manifest.get("metadata_records", 0):
        return None
    log.info("%s is newer than the parts beside it, so it is compared with %s.", idx, rec.name)
    return idx if (_keys_of(scan_records(rec), idx, rec) < 0).any() else None


def _idx_of(rec: Path) -> Path:
    return rec.with_suffix(".IDX" if rec.with_suffix(".IDX").is_file() else ".idx")


def _keys_of(records: Records, idx: Path, path: Path) -> np.ndarray:
    """Return each image's key in the `.idx`, or -1 if it has none.

    This also refuses a `.rec` that was cut between two records, which only the `.idx` can show.
    """
    keys, offsets = read_idx(idx)
    is_image = among(offsets, records.starts)
    strays = np.sort(offsets[~is_image & ~among(offsets, records.metadata)])
    if len(strays):
        size = path.stat().st_size
        problem = (
            f"{path} ends at {size}. The .rec is truncated; download or copy it again"
            if strays[0] >= size
            else f"no record of {path} starts there. The .idx is damaged or belongs to another "
            "dataset; replace or remove it"
        )
        raise UserError(f"{idx} lists a record at offset {strays[0]}, but {problem}.")
    found = np.full(len(records.starts), -1)
    found[np.searchsorted(records.starts, offsets[is_image])] = keys[is_image]
    return found


def _check_classes(path: Path, records: Records, options: SourceOptions) -> None:
    classes = int(records.labels.max()) + 1
    if classes > EXACT_LABELS + 1 and options.labelled and options.shared_names != "merge":
        raise UndecidedError(
            f"{path} has labels above {EXACT_LABELS:,}, which RecordIO's float32 rounds, so "
            "neighbouring people may share one. Convert from the original images, or add "
            "--shared-names merge if each label is still one person."
        )
    if not (facts := path.with_name("property")).is_file():
        return
    declared = read_class_count(facts)
    if declared is None:
        log.warning("%s has no line of classes,height,width. It is not used.", facts)
    elif classes > 1 and declared != classes:
        found = f"{facts} declares {declared} classes, but the labels run to {classes - 1}."
        # Only an .idx, or the metadata that follows the images, shows that the file is whole.
        ends_in_metadata = (records.metadata > records.starts[-1]).any()
        if declared > classes and not (ends_in_metadata or _idx_of(path).is_file()):
            problem = f"{found} {path.name} may be cut short. Copy it again, or correct the count."
            check_missing(declared - classes, declared, options, problem, spare=1)
        log.warning("%s The labels are used.", found)
