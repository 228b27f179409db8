"""Write the planned images as OFRecord parts, RecordIO, folders or pairs, and their tables."""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oneflow_face.data.datasets.index import make_index, write_index
from oneflow_face.data.datasets.pairing import draw_pairs
from oneflow_face.data.datasets.people import name_key
from oneflow_face.data.formats.dataset_folder import (
    NAME_MAP,
    SKIPPED,
    SUCCESS,
    write_manifest,
    write_name_map,
    write_skipped,
)
from oneflow_face.data.formats.image_folder import natural_order
from oneflow_face.data.formats.ofrecord.samples import frame_samples
from oneflow_face.data.formats.recordio import records as recordio
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.merge import MergedSources
from oneflow_face.prepare.convert.options import DEFAULT_IMAGE_SIZE, ConvertOptions
from oneflow_face.prepare.convert.plan import SplitPlan
from oneflow_face.system import atomic
from oneflow_face.system.checksum import xxh128_of_file
from oneflow_face.system.console import Advance, progress
from oneflow_face.system.local_copy import origin_of

log = logging.getLogger(__name__)

_PART_BYTES = 512 << 20
_PIECES_PER_CALL = os.sysconf("SC_IOV_MAX")
_FOLDS = 10
_SUFFIXES = {b"\x89P": ".png", b"BM": ".bmp", b"RI": ".webp", b"P2": ".pgm", b"P5": ".pgm"}
_SUFFIXES |= {b"P3": ".ppm", b"P6": ".ppm"}
# Some file system forbids these in a name, or they would hide the folder from a scan.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|^_(?=_MACOSX$)|^@(?=eaDir$)')
_NAME_BYTES = 200


class Written(NamedTuple):
    counts: dict[str, dict[str, int]]
    """The images of each split, and its parts or its people and pairs."""
    packed: dict[Path, np.ndarray]
    """The merged rows in each packed file or folder, in the order of its records."""
    rows: np.ndarray
    """Every merged row that was written."""
    checksums: dict[str, str]
    """The XXH128 of each part, by its name in the dataset's folder."""


def write_splits(
    folder: Path, merged: MergedSources, plan: SplitPlan, options: ConvertOptions
) -> Written:
    """Write each split in the format that `options` asks for."""
    packed, written, checksums = {}, dict(plan.rows), dict[str, str]()
    facts = {name: {"images": len(rows)} for name, rows in plan.rows.items()}
    # Held-out sets come first: they are small, and they can turn out to be too small.
    for name, rows in reversed(plan.rows.items()):
        if name != "train" and options.split_by == "identity":
            facts[name]["people"] = len(np.unique(merged.people[rows]))
            path = folder / f"{name}.bin"
            paired = _write_held_out(path, merged, rows, options.seed)
            facts[name]["pairs"] = len(paired) // 2
            written[name] = np.unique(paired)
            if options.to != "folders":
                packed[path] = paired
        elif options.to == "ofrecord":
            if options.shuffle:
                np.random.default_rng(options.seed).shuffle(rows)
            labels = plan.labels[merged.people[rows]]
            parts = _write_parts(
                folder / name,
                merged,
                rows,
                labels,
                num_parts=options.num_parts if name == "train" else None,
                suffix_length=options.suffix_length,
            )
            facts[name]["parts"], packed[folder / name] = len(parts), rows
            checksums |= {f"{name}/{part}": checksum for part, checksum in parts.items()}
        else:
            by_label = rows[np.argsort(merged.people[rows], kind="stable")]
            samples = _samples(merged, plan, by_label)
            if options.to == "rec":
                recordio.write_dataset(folder, samples, _image_shape(merged.read(rows[:1])[0]))
                packed[folder / "train.rec"] = by_label
            else:
                _write_folders(folder, samples, _folder_names(merged, plan))
    return Written(facts, packed, np.concatenate(list(written.values())), checksums)


def write_tables(
    folder: Path, merged: MergedSources, plan: SplitPlan, facts: dict[str, Any], *, with_names: bool
) -> None:
    if with_names and (plan.renumbered or merged.sources[0].names):
        labels = plan.labels[plan.people].tolist()
        origins = {source.path: origin_of(source.path) for source in merged.sources}
        people = zip(merged.identify(plan.people), labels, plan.images.tolist(), strict=True)
        rows = (
            (label, name, origins[source.path], count) for (name, source), label, count in people
        )
        write_name_map(folder / NAME_MAP, rows)
    if plan.skipped:
        write_skipped(folder / SKIPPED, plan.skipped)
    files = sorted(folder.iterdir())
    for path in files:
        atomic.sync(path)
    write_manifest(folder, {**facts, "files": [path.name for path in files]})


def _write_parts(
    folder: Path,
    merged: MergedSources,
    rows: np.ndarray,
    labels: np.ndarray,
    *,
    num_parts: int | None,
    suffix_length: int,
) -> dict[str, str]:
    """Write `rows` in their order, with one label each, and return each part's checksum."""
    lengths = merged.lengths[rows]
    count = num_parts or -(-int(lengths.sum(dtype=np.int64)) // _PART_BYTES)
    if count > len(rows):
        # OneFlow's own reader cannot take an empty part.
        log.warning("There are only %d images, so that is the number of parts.", len(rows))
        count = len(rows)
    folder.mkdir()
    parts = [folder / f"part-{number:0{suffix_length}}" for number in range(count)]
    bounds = np.arange(count + 1) * len(rows) // count
    offsets, checksums = np.empty(len(rows), np.int64), {}
    with progress(f"Writing {folder.name}", len(rows)) as advance:
        for part, share in zip(parts, map(slice, bounds, bounds[1:]), strict=True):
            _write_part(part, merged, rows[share], labels[share], offsets[share], advance)
            checksums[part.name] = xxh128_of_file(part)
    write_index(parts, make_index(parts, offsets, lengths, labels, np.diff(bounds).tolist()))
    (folder / SUCCESS).touch()
    return checksums


def _write_part(
    path: Path,
    merged: MergedSources,
    rows: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    advance: Advance,
) -> None:
    """Write one part, and fill in its images' `offsets`. The next chunk is read meanwhile."""
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as writer:
        size, writing = 0, writer.submit(_write_pieces, file.fileno(), [])
        for chunk in merged.chunks(rows):
            pieces, starts = frame_samples(merged.read(rows[chunk]), labels[chunk])
            size += writing.result()
            offsets[chunk] = size + starts
            writing = writer.submit(_write_pieces, file.fileno(), pieces)
            advance(len(starts))
        writing.result()
        os.fsync(file.fileno())


def _write_pieces(descriptor: int, pieces: list[bytes]) -> int:
    """Write the pieces and return their size. Joining them would copy every image once more."""
    total = 0
    for start in range(0, len(pieces), _PIECES_PER_CALL):
        group = pieces[start : start + _PIECES_PER_CALL]
        size, written = sum(map(len, group)), os.writev(descriptor, group)
        while written < size:  # A full disk gives a short write first, and its error next.
            written += os.write(descriptor, b"".join(group)[written:])
        total += size
    return total


def _image_shape(image: bytes) -> tuple[int, int]:
    """Return the height and width for a `.rec`'s property file. A broken image gets the usual."""
    from oneflow_face.data.images.decode import ImageError, image_shape  # Slow to load.

    try:
        return image_shape(image)
    except ImageError:
        return DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE


def _write_folders(folder: Path, samples: Iterator[tuple[int, bytes]], names: list[str]) -> None:
    for name, (_, own) in zip(names, groupby(samples, itemgetter(0)), strict=True):
        (folder / name).mkdir()
        for number, (_, image) in enumerate(own):
            (folder / name / f"{number:04}{_SUFFIXES.get(image[:2], '.jpg')}").write_bytes(image)


def _samples(
    merged: MergedSources, plan: SplitPlan, rows: np.ndarray
) -> Iterator[tuple[int, bytes]]:
    with progress("Writing train", len(rows)) as advance:
        for chunk in merged.chunks(rows):
            labels = plan.labels[merged.people[rows[chunk]]].tolist()
            yield from zip(labels, merged.read(rows[chunk]), strict=True)
            advance(len(labels))


def _folder_names(merged: MergedSources, plan: SplitPlan) -> list[str]:
    """Name each folder after its person. The label goes first if the names would sort otherwise."""
    names = [
        _UNSAFE.sub("_", name).encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
        for name, _ in merged.identify(plan.people)
    ]
    distinct = len({name_key(name) for name in names if name}) == len(names)
    if distinct and natural_order(names) == names:
        return names
    return [f"{label}_{name}" for label, name in zip(plan.labels[plan.people], names, strict=True)]


def _write_held_out(path: Path, merged: MergedSources, rows: np.ndarray, seed: int) -> np.ndarray:
    """Write balanced pairs of the images at `rows`, and return the row of each image in them."""
    from oneflow_face.data.formats.pairs import write_bin  # Slow to load.

    try:
        first, second, same = draw_pairs(merged.people[rows], None, _FOLDS, seed)
    except UserError as error:
        raise UserError(
            f"Too few people are held out for {path.name}: {error} "
            "A larger share in --split, or --min-images, does that."
        ) from None
    paired = rows[np.column_stack([first, second]).ravel()]
    write_bin(path, merged.read(paired), same)
    return paired
