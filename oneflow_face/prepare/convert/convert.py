"""Convert the datasets that people have to OFRecord parts, and back."""

import logging
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.files import FolderImages
from oneflow_face.data.datasets.images import Images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_faceless, check_readable, report_skipped
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.open import Source, check_options, find_source, join_shards
from oneflow_face.data.datasets.recordio import RecordIOImages, before_conversion, listing_checksums
from oneflow_face.data.formats.dataset_folder import SKIPPED
from oneflow_face.data.formats.source_paths import SUFFIX, paths_file, write_paths
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.fixes import Fixes, read_fixes
from oneflow_face.prepare.convert.destination import (
    check_replaceable,
    check_space,
    keeps_name_map,
    open_destination,
)
from oneflow_face.prepare.convert.fixed import FixedImages
from oneflow_face.prepare.convert.marks import Mark
from oneflow_face.prepare.convert.merge import MergedSources, check_merge
from oneflow_face.prepare.convert.options import DEFAULT_IMAGE_SIZE, ConvertOptions
from oneflow_face.prepare.convert.plan import make_plan
from oneflow_face.prepare.convert.write import write_splits, write_tables
from oneflow_face.system.destination import check_output_folder
from oneflow_face.system.local_copy import local_file, origin_of

if TYPE_CHECKING:
    from oneflow_face.inference.detector import Detector

log = logging.getLogger(__name__)


class _Prepared(NamedTuple):
    images: Images
    marks: np.ndarray
    """The `Mark` of each image."""
    no_face: int
    """How many photos were left out for having no face."""


def convert(sources: Sequence[Path], destination: Path, **choices: Any) -> dict[str, Any]:
    """Write the sources as one dataset and return its facts. `choices` are `ConvertOptions`."""
    options, folder = ConvertOptions(**choices), check_output_folder(destination)
    paths = [local_source(source, options.reading) for source in sources]
    with open_destination(folder) as target:
        found = _find_sources(paths, target.folder, options)
        replaced = check_replaceable(target, found, options)
        detector = _open_detector(options.detector)
        # Parts beside their .rec record the files that list its images, to notice a later edit.
        in_place = [
            each.path
            for each in found
            if each.reader is RecordIOImages and each.folder.samefile(target.folder)
        ]
        listings = {"source_checksums": listing_checksums(in_place[0])} if in_place else {}
        opened = [
            source.open(scratch=target.spools / f"{number}-members")
            for number, source in enumerate(found)
        ]
        check_merge(opened, options.reading)
        fixes = read_fixes(local_file(options.fixes), opened[0]) if options.fixes else None
        pair_sets = _name_pair_sets(opened, target.folder, options.held_out_names)
        copies = _with_their_paths(pair_sets)
        target.check_free(copies, paths, options.overwrite)

        ready = [
            _prepare(source, target.spools / str(number), options, detector, fixes)
            for number, source in enumerate(opened)
        ]
        merge_names = options.reading.shared_names == "merge"
        merged = MergedSources([each.images for each in ready], merge_names=merge_names)
        plan = make_plan(merged, options)
        with_names = not keeps_name_map(target.folder, renumbered=plan.renumbered)
        check_space(target.folder, int(merged.lengths[plan.rows["train"]].sum(dtype=np.int64)))
        written = write_splits(target.new, merged, plan, options)
        if any(source.has_paths for source in opened):
            folders = [source.root for source in opened]
            for path, rows in written.packed.items():
                write_paths(path, merged.source_paths(rows, folders), merged.lengths[rows])
        facts = {
            "images": len(plan.rows["train"]),
            "classes": len(plan.people),
            "num_classes": int(plan.labels.max()) + 1,
            "splits": written.counts,
            "pair_sets": sorted(Path(name).stem for name in pair_sets),
            **_count_changes(ready, written.rows, options),
            "skipped": len(plan.skipped),
            "metadata_records": sum(source.metadata_records for source in opened),
            "sources": [origin_of(path) for path in paths],
            "seed": options.seed,
        }
        if options.reading.whole_images or all(source.meant_whole for source in opened):
            facts["whole_images"] = True
        for name, path in copies.items():
            shutil.copyfile(path, target.new / name)
        if options.to != "folders":
            stored = facts | listings | {"checksums": written.checksums}
            write_tables(target.new, merged, plan, stored, with_names=with_names)
        target.publish(replaced)
    table = f"a conversion to OFRecord lists them in {SKIPPED}"
    if options.to != "folders":
        table = f"all are in {target.folder / SKIPPED}"
    report_skipped(plan.skipped, table)
    return {"destination": str(destination), **facts}


def _find_sources(
    paths: Sequence[Path], destination: Path, options: ConvertOptions
) -> list[Source]:
    sources = []
    for path in paths:
        # When converting in place, any parts there are an earlier result and not the source.
        given = before_conversion(path) if path.resolve() == destination.resolve() else path
        source = find_source(given, options.reading)
        if source.reader is FolderImages:  # Inside it, the result would pass for a person.
            check_output_folder(destination, outside=[path])
        if source.reader is OFRecordImages and parts_folder(path / "val"):
            log.warning("Only the training parts of %s are converted.", path)
        sources.append(source)
    prefix = options.reading.source_prefix
    places = {(parts_folder(each.path, prefix) or each.path).resolve() for each in sources}
    if len(places) < len(sources):
        raise UserError("One source is given twice, which would double its people. Give it once.")
    sources = join_shards(sources)
    if options.fixes and len(sources) > 1:
        raise UserError(
            "--fixes names the images of one source, as `audit` read it. Convert each source "
            "with its own fixes and merge the results, or merge them first and audit that."
        )
    check_options(sources, options.reading, also_used=("shared_names", "max_missing"))
    return sources


def _open_detector(name: str | Path | None) -> "Detector | None":
    if name is None:
        return None
    from oneflow_face.inference.detector import open_detector  # Slow to load.

    return open_detector(name)


def _name_pair_sets(
    sources: Sequence[Images], destination: Path, reserved: Collection[str]
) -> dict[str, Path]:
    """Choose a file name for each pair set that is copied. A name that is taken gets a number."""
    named: dict[str, Path] = {}
    for path in dict.fromkeys(path for source in sources for path in source.pair_sets):
        if path.parent.samefile(destination):
            continue
        name, number = f"{path.stem}.bin", 1
        while name in named or name in reserved:
            number += 1
            name = f"{path.stem}_{number}.bin"
        if number > 1:
            log.warning("%s is copied as %s, because its name is taken.", path, name)
        named[name] = path
    return named


def _with_their_paths(pair_sets: dict[str, Path]) -> dict[str, Path]:
    beside = {name + SUFFIX: paths_file(path) for name, path in pair_sets.items()}
    return pair_sets | {name: path for name, path in beside.items() if path.is_file()}


def _prepare(
    source: Images,
    spool: Path,
    options: ConvertOptions,
    detector: "Detector | None",
    fixes: Fixes | None,
) -> _Prepared:
    """Normalise a source's images, and apply the fixes.

    Packed images are copied as they are, unless a size or a detector is given.
    """
    images, rows, marks, no_face = source, None, np.zeros(len(source), np.uint8), 0
    if source.lengths is None or options.image_size or detector:
        # These are slow to load.
        from oneflow_face.data.datasets.whole_photos import check_cropped
        from oneflow_face.prepare.convert.spool import SpooledImages

        size = options.image_size or DEFAULT_IMAGE_SIZE
        if not detector:
            check_cropped(source, size, options.reading)
        # Options that change no spooled image must not restart an interrupted conversion.
        reading = replace(options.reading, max_missing=0)
        request = repr(replace(options, overwrite=False, fixes=None, reading=reading))
        images = spooled = SpooledImages(source, size, spool, request, detector)
        rows, marks, no_face = spooled.rows, spooled.marks, spooled.no_face
        check_readable(spooled.unreadable, len(source), source.path, options.reading)
        # Gathered photos often include some without a face, which training can do without.
        check_faceless(no_face, len(source), source.path, options.reading, spare=len(source) // 2)
    if fixes:
        rows = np.arange(len(source)) if rows is None else rows
        images = fixed = FixedImages(images, rows, fixes)
        marks = marks[fixed.rows]
    return _Prepared(images, marks, no_face)


def _count_changes(
    ready: Sequence[_Prepared], written: np.ndarray, options: ConvertOptions
) -> dict[str, int]:
    """Count what was done to the sources, and to the images at the merged rows `written`."""
    marks = np.concatenate([each.marks for each in ready])[written]
    marked = {mark: int(np.count_nonzero(marks & mark)) for mark in Mark}
    warn_of_scaling(marked[Mark.SCALED], options.image_size or DEFAULT_IMAGE_SIZE)
    facts = {"re_encoded": marked[Mark.RE_ENCODED]}
    if isinstance(fixed := ready[0].images, FixedImages):  # Fixes are for a single source.
        facts |= fixed.counts
    if options.detector is not None:
        from oneflow_face.inference.detector import report_faces

        facts |= report_faces(sum(each.no_face for each in ready), marked[Mark.SEVERAL_FACES])
    return facts
