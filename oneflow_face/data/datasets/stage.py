"""Copying a dataset's parts to a RAM disk, once for all the processes of a node."""

import hashlib
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from oneflow_face.data.datasets.index import part_stamps, write_index
from oneflow_face.data.datasets.ofrecord import DatasetChangedError, OFRecordImages
from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.console import Advance, progress
from oneflow_face.system.destination import check_owner, create_folder, local_path, restrict
from oneflow_face.system.local_copy import copies_folder
from oneflow_face.system.lock import locked
from oneflow_face.system.resources import room_in

log = logging.getLogger(__name__)

_BLOCK_BYTES = 4 << 20
_INDEX_BYTES_PER_IMAGE = 16


def stage(dataset: OFRecordImages, stage_dir: str | Path) -> OFRecordImages:
    """Return a verified copy of the dataset in `stage_dir`, making it unless it is there."""
    stage_dir = local_path(stage_dir)
    if stage_dir.exists() and not stage_dir.is_dir():
        raise UserError(f"{stage_dir} is a file. Give a folder on a RAM disk, such as /dev/shm.")
    if dataset.path.is_relative_to(copies_folder(stage_dir)):  # It was fetched straight there.
        return dataset
    stage_dir.mkdir(parents=True, exist_ok=True)
    copy = stage_dir / _name_of_copy(dataset)
    with locked(stage_dir, lambda: log.info("Waiting for another copy into %s", stage_dir)):
        check_owner(copy)
        if _is_current(copy, dataset):
            restrict(copy, like=dataset.parts)
            log.info("Using the staged copy %s", copy)
        else:
            with atomic.writing_to(copy):
                _make_copy(copy, dataset)
        _link_the_rest(copy, dataset)
    return OFRecordImages(copy, dataset.options)


def _name_of_copy(dataset: OFRecordImages) -> str:
    """Name the copy after its user and its parts, since a RAM disk is shared."""
    first = dataset.parts[0].parent.resolve() / dataset.parts[0].name
    digest = hashlib.sha256(b"%d %s" % (os.getuid(), os.fsencode(first))).hexdigest()
    return f"{dataset.root.resolve().name[:50]}-{digest[:12]}"


def _copied_parts(copy: Path, dataset: OFRecordImages) -> list[Path]:
    return [copy / SPLITS[0] / part.name for part in dataset.parts]


def _is_current(copy: Path, dataset: OFRecordImages) -> bool:
    parts = _copied_parts(copy, dataset)
    try:
        listed = [path for path in parts[0].parent.iterdir() if not path.name.startswith(".")]
        return len(listed) == len(parts) and part_stamps(parts) == dataset.stamps
    except FileNotFoundError:
        return False


def _make_copy(copy: Path, dataset: OFRecordImages) -> None:
    # The name is fixed, so that the next attempt frees what a killed one left in memory.
    partial = copy.with_name(f".{copy.name}.partial")
    check_owner(partial)
    atomic.remove(partial)
    atomic.remove(copy)
    size = sum(part.stat().st_size for part in dataset.parts)
    _check_space(copy.parent, size + _INDEX_BYTES_PER_IMAGE * len(dataset))
    log.info("Staging %s MiB in %s", f"{size / 2**20:,.0f}", copy)
    parts = _copied_parts(partial, dataset)
    try:
        create_folder(partial, like=dataset.parts)
        parts[0].parent.mkdir()
        with progress("Staging", size) as advance:
            for source, target in zip(dataset.parts, parts, strict=True):
                _copy_verified(source, target, advance)
        if part_stamps(parts) != dataset.stamps or part_stamps(dataset.parts) != dataset.stamps:
            raise DatasetChangedError(
                f"{dataset.path} changed while it was staged. Wait for that to end, then try again."
            )
        write_index(parts, dataset.index)
        restrict(partial, like=dataset.parts)
        partial.rename(copy)
    finally:
        atomic.remove(partial)


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := room_in(folder)):
        raise UserError(
            f"Staging needs {needed / 2**20:,.1f} MiB, and {folder} has room for "
            f"{free / 2**20:,.1f} MiB. Free some memory or enlarge it, or leave the data "
            "where it is and set shuffle_run=256."
        )


def _copy_verified(source: Path, target: Path, advance: Advance) -> None:
    facts, written, read_back = source.stat(), 0, 0
    with target.open("wb") as file:
        for block in _blocks(source):
            written = zlib.crc32(block, written)
            advance(file.write(block))
    for block in _blocks(target):
        read_back = zlib.crc32(block, read_back)
    if read_back != written or target.stat().st_size != facts.st_size:
        raise UserError(
            f"The copy of {source} differs from it. Check that nothing is writing to the "
            f"dataset, and that {target.parents[2]} is sound."
        )
    os.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def _link_the_rest(copy: Path, dataset: OFRecordImages) -> None:
    """Link validation sets and the name map, so that the copy can stand for the dataset."""
    parts = set(dataset.parts)
    for entry in dataset.root.iterdir():
        link = copy / entry.name
        if not (entry in parts or entry.name.startswith(".") or os.path.lexists(link)):
            link.symlink_to(entry.resolve())
