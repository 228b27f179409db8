"""A folder of OFRecord parts, which is what training reads."""

import logging
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Reader
from oneflow_face.data.datasets.index import open_index, part_stamps
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.recordio import before_conversion, edited_listing
from oneflow_face.data.datasets.spans import OpenFile, most_open_files
from oneflow_face.data.formats.dataset_folder import (
    MANIFEST,
    NAME_MAP,
    SPLITS,
    read_dataset_manifest,
    read_dataset_names,
)
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)


class DatasetChangedError(UserError):
    """A part is no longer the one that the index describes."""


class OFRecordImages(Reader):
    """The images of all parts, in order. A part that changes after opening raises an error."""

    kind = "OFRecord"

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("source_prefix", "max_missing")

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        if not (parts := parts_folder(path, options.source_prefix)):
            return None
        if (rec := before_conversion(path)) != path:
            log.info("Reading the parts in %s. To read %s instead, give its path.", parts, rec)
        return path

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        self.path, self.options = Path(path), options
        self.parts = parts = _find_parts(self.path, options)
        self.stamps = part_stamps(parts)
        self.index = index = open_index(parts)
        self.labels, self.lengths, self.fingerprint = index.labels, index.lengths, index.fingerprint
        self._firsts = [0, *accumulate(index.counts)]
        kept = most_open_files()
        self._open = lru_cache(kept)(lambda number: OpenFile(parts[number]))
        # An open part outlives its name, so a job keeps its data if the dataset is replaced.
        for number in range(min(kept, len(parts))):
            self._open(number)
        manifest = read_dataset_manifest(self.root)
        self.meant_whole = manifest.get("whole_images") is True
        self._check_count(manifest.get("splits", {}).get(parts[0].parent.name, {}))
        if (name := parts[0].parent.resolve().name) in SPLITS:
            self.packed = self.root / name
        if (rec := before_conversion(self.path)) != self.path:
            self._check_current(rec)

    @property
    def root(self) -> Path:
        folder = self.parts[0].parent
        if folder.name in ("", ".."):
            folder = folder.resolve()
        if folder.name not in SPLITS:
            return folder
        # The old shuffling converter, used as its README says, writes DEST/train/train.
        above = folder.parent
        nested = folder.name == above.name == "train" and not read_dataset_manifest(above)
        return above.parent if nested else above

    @property
    def names_file(self) -> Path | None:
        """The map from labels to names, if the dataset has one."""
        path = self.root / NAME_MAP
        return path if path.is_file() else None

    @cached_property
    def names(self) -> Mapping[int, str]:
        return read_dataset_names(self.names_file) if self.names_file else {}

    def image(self, row: int) -> bytes:
        # A read, unlike a mapping, leaves no pages on the process's account, and a part that
        # shrinks gives an error where a mapping would give SIGBUS.
        number, length = self._part_of(row), self.index.lengths.item(row)
        try:
            part = self._open(number)
            image = os.pread(part.descriptor, length, self.index.offsets.item(row))
            # After the read, so that a part which is being written over cannot slip through.
            facts = os.fstat(part.descriptor)
        except OSError as error:
            raise self._changed(row, f"can no longer be read ({error.strerror})") from None
        if len(image) < length or [facts.st_size, facts.st_mtime_ns] != self.stamps[number][1:]:
            how = "shrunk" if len(image) < length else "changed"
            raise self._changed(row, f"has {how} since it was opened")
        return image

    def read(self, rows: np.ndarray) -> list[bytes]:
        """Read many images, and check each part for changes only once."""
        parts = np.searchsorted(self._firsts, rows, side="right") - 1
        lengths, offsets = self.index.lengths[rows].tolist(), self.index.offsets[rows].tolist()
        spans = sorted(zip(parts.tolist(), offsets, lengths, range(len(rows)), strict=True))
        images = [b""] * len(rows)
        with suppress(OSError):
            for number, own in groupby(spans, itemgetter(0)):
                part = self._open(number)
                for _, offset, length, place in own:
                    images[place] = os.pread(part.descriptor, length, offset)
                facts = os.fstat(part.descriptor)
                if [facts.st_size, facts.st_mtime_ns] != self.stamps[number][1:]:
                    break
            else:
                if list(map(len, images)) == lengths:
                    return images
        return super().read(rows)  # One at a time, to name the cause.

    def will_need(self, wanted: Iterable[int] | np.ndarray) -> None:
        """Ask the kernel to start reading these images. Neighbours make one request."""
        rows = np.unique(np.fromiter(wanted, np.int64))
        if not len(rows) or not hasattr(os, "posix_fadvise"):
            return
        parts = np.searchsorted(self._firsts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(parts) > 0))
        firsts, lasts = np.append(0, breaks + 1), rows[np.append(breaks, -1)]
        starts = self.index.offsets[rows[firsts]]
        sizes = self.index.offsets[lasts] + self.index.lengths[lasts] - starts
        # A size of 0 would mean the rest of the file.
        spans = np.column_stack([parts[firsts], starts, np.maximum(sizes, 1)]).tolist()
        with suppress(OSError):  # The read that follows names the cause.
            for number, start, size in spans:
                part = self._open(number)
                os.posix_fadvise(part.descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def locate(self, row: int) -> str:
        part = self._part_of(row)
        record = row - self._firsts[part]
        return f"{self.parts[part]}, record {record}, offset {self.index.offsets[row]}"

    def _changed(self, row: int, problem: str) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.locate(row)}: the part {problem}. Was the dataset converted, staged or "
            "copied again while in use? Restore it, then start again; a job goes on with "
            "resume=True."
        )

    def _part_of(self, row: int) -> int:
        return bisect_right(self._firsts, row) - 1

    def _check_current(self, rec: Path) -> None:
        """Refuse parts that hide a `.rec` whose `.idx` was edited after they were written."""
        if listing := edited_listing(rec, self.parts[0].stat().st_mtime_ns, len(self)):
            folder = self.parts[0].parent
            raise UserError(
                f"{listing} has changed since the parts in {folder} were written, so they may hold "
                f"images that you removed. Run `oneflow-face convert {self.path} {self.path} "
                f"--overwrite` again, or give the path {self.path / 'train'} to use the parts "
                "as they are."
            )

    def _check_count(self, written: Mapping[str, int]) -> None:
        """Compare the number of images with the manifest's, if there is a manifest."""
        folder = self.parts[0].parent
        if not len(self):
            raise UserError(f"The parts in {folder} are all empty. Convert or copy them again.")
        expected = written.get("images", len(self))
        counts = (
            f"{folder} holds {len(self):,} images in {len(self.parts):,} parts, but {MANIFEST} "
            f"says that it was written with {expected:,} in {written.get('parts')}."
        )
        if expected < len(self):
            raise UserError(
                f"{counts} Parts of another conversion would bring other labels. Remove them, or "
                f"remove {self.root / MANIFEST} if you added them yourself."
            )
        if expected > len(self):
            problem = f"{counts} A part is missing or cut short; copy it again."
            check_missing(expected - len(self), expected, self.options, problem)
            log.warning(problem)


def parts_folder(path: Path, prefix: str = "part-") -> Path | None:
    """Return the first of `path`, `path/train` and `path/train/train` that holds parts."""
    for folder in (path, path / "train", path / "train" / "train"):
        if folder.is_dir() and _numbered(folder, prefix):
            return folder
    return None


def _find_parts(path: Path, options: SourceOptions) -> list[Path]:
    """List a dataset's parts by number, and report any that is missing."""
    prefix, suffix_length = options.source_prefix, options.suffix_length
    folder = parts_folder(path, prefix)
    if folder is None:
        raise UserError(f"{path} has no parts named like {prefix}0. Check part_name_prefix.")
    found = _numbered(folder, prefix)
    if suffix_length is not None:
        example = found[0][1]
        found = [(n, name) for n, name in found if name == prefix + str(n).zfill(suffix_length)]
        if not found:
            raise UserError(
                f"{folder} has parts named like {example}, which does not fit "
                f"part_name_suffix_length={suffix_length}. Correct that setting, or remove it."
            )
    _check_numbers(folder, found, options)
    return [folder / name for _, name in found]


def _numbered(folder: Path, prefix: str) -> list[tuple[int, str]]:
    pattern = re.compile(re.escape(prefix) + "([0-9]+)")
    with os.scandir(folder) as entries:
        return sorted(
            (int(match[1]), entry.name)
            for entry in entries
            if (match := pattern.fullmatch(entry.name)) and not entry.is_dir()
        )


def _check_numbers(folder: Path, found: list[tuple[int, str]], options: SourceOptions) -> None:
    for (number, name), (following, next_name) in pairwise(found):
        if following == number:
            raise UserError(
                f"{folder} has both {name} and {next_name}. Remove one set of parts, or choose "
                "one with part_name_suffix_length."
            )
    last, prefix = found[-1][0], options.source_prefix
    if missing := last + 1 - len(found):
        first = next(at for at, (number, _) in enumerate(found) if number != at)
        name = prefix + str(first).zfill(len(found[0][1]) - len(prefix))
        problem = (
            f"{folder / name} is missing: of the {last + 1:,} parts up to {found[-1][1]}, "
            f"{len(found):,} are there. Copy the others again."
        )
        check_missing(missing, last + 1, options, problem)
        log.warning(problem)
