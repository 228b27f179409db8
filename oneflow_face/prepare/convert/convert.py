"""From the datasets that people have to OFRecord parts, and back."""

import logging
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oneflow_face.data.datasets.files import FolderImages
from oneflow_face.data.datasets.images import Images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_readable, report_skipped
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.open import Source, check_options, find_source
from oneflow_face.data.datasets.recordio import before_conversion
from oneflow_face.data.formats.dataset_folder import (
    MANIFEST,
    NAME_MAP,
    SKIPPED,
    SPLITS,
    read_dataset_manifest,
    read_name_map,
    write_manifest,
    write_name_map,
    write_skipped,
)
from oneflow_face.data.formats.source_paths import SUFFIX, is_paths_file, paths_file, write_paths
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.fixes import Fixes, read_fixes
from oneflow_face.prepare.convert.destination import Destination, open_destination
from oneflow_face.prepare.convert.fixed import FixedImages
from oneflow_face.prepare.convert.marks import Mark
from oneflow_face.prepare.convert.merge import MergedSources, check_merge
from oneflow_face.prepare.convert.plan import ConvertOptions, SplitPlan, make_plan
from oneflow_face.prepare.convert.write import (
    write_folders,
    write_held_out,
    write_parts,
    write_recordio,
)
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_output_folder

if TYPE_CHECKING:
    from oneflow_face.inference.detector import Detector

log = logging.getLogger(__name__)

DEFAULT_IMAGE_SIZE = 112

_TRAINING_FILES = {"ofrecord": ["train"], "rec": ["train.rec", "train.idx", "property"]}


class _Prepared(NamedTuple):
    images: Images
    marks: np.ndarray
    """The `Mark` of each image."""
    counts: dict[str, int]
    """Of the photos with no face, and of what the fixes did."""


def convert(sources: Sequence[Path], destination: Path, **choices: Any) -> dict[str, Any]:
    """Write the sources as one dataset and return its facts. `choices` are `ConvertOptions`."""
    options, paths = ConvertOptions(**choices), [Path(source).expanduser() for source in sources]
    with open_destination(check_output_folder(destination)) as target:
        found = _find_sources(paths, target.folder, options)
        replaced = _check_destination(target, found, options)
        detector = _open_detector(options.detector)
        opened = [source.open() for source in found]
        check_merge(opened, options.reading)
        fixes = read_fixes(Path(options.fixes), opened[0]) if options.fixes else None
        pair_sets = _name_pair_sets(opened, target.folder, _held_out(options))
        copies = _with_their_paths(pair_sets)
        target.check_free(copies, paths, options.overwrite)

        ready = [
            _prepare(source, target.spools / str(number), options, detector, fixes)
            for number, source in enumerate(opened)
        ]
        merge_names = options.reading.shared_names == "merge"
        merged = MergedSources([each.images for each in ready], merge_names=merge_names)
        plan = make_plan(merged, options)
        keeps_name_map = _keeps_name_map(target.folder, plan)
        _check_space(target.folder, merged, plan)
        splits, packed, written = _write_splits(target.new, merged, plan, options)
        if any(source.has_paths for source in opened):
            folders = [source.root for source in opened]
            for path, rows in packed.items():
                write_paths(path, merged.source_paths(rows, folders), merged.lengths[rows])
        facts = {
            "images": len(plan.rows["train"]),
            "classes": len(plan.people),
            "num_classes": int(plan.labels.max()) + 1,
            "splits": splits,
            "pair_sets": sorted(Path(name).stem for name in pair_sets),
            **_count_changes(ready, written, options),
            "skipped": len(plan.skipped),
            "metadata_records": sum(source.metadata_records for source in opened),
            "sources": [str(path) for path in paths],
            "seed": options.seed,
        }
        if options.reading.whole_images or all(source.meant_whole for source in opened):
            facts["whole_images"] = True
        for name, path in copies.items():
            shutil.copyfile(path, target.new / name)
        if options.to != "folders":
            _write_tables(target.new, merged, plan, facts, with_names=not keeps_name_map)
        target.publish(replaced)
    table = f"a conversion to OFRecord lists them in {SKIPPED}"
    if options.to != "folders":
        table = f"all are in {target.folder / SKIPPED}"
    report_skipped(plan.skipped, table)
    return {"destination": str(destination), **facts}


def _check_destination(
    target: Destination, sources: Sequence[Source], options: ConvertOptions
) -> set[str]:
    """Refuse before any long work, and return the entries that the new dataset replaces."""
    if options.to == "folders":
        if target.entries():
            raise UserError(
                f"{target.folder} is not empty, and folders of images are never replaced, even "
                "with --overwrite. Choose another DEST."
            )
        return set()
    manifest = read_dataset_manifest(target.folder)
    earlier = set(map(str, manifest.get("files", [])))
    ours = earlier | ({MANIFEST} if manifest else set())
    packed = [_TRAINING_FILES[options.to][0], *_held_out(options)]
    tables = {MANIFEST, NAME_MAP, SKIPPED, *(name + SUFFIX for name in packed)}
    in_place = any(each.folder.samefile(target.folder) for each in sources)
    if in_place and _is_users_name_map(target.folder) and read_name_map(target.folder / NAME_MAP):
        tables.remove(NAME_MAP)
    ours |= {name for name in tables if is_paths_file(target.folder / name)}  # As `pairs` writes.
    if foreign := sorted(tables & set(target.entries()) - ours):
        raise UserError(
            f"{target.folder / foreign[0]} is in the way: no conversion wrote it, so even "
            "--overwrite leaves it. Move it, or choose another DEST."
        )
    names = {*tables, *_TRAINING_FILES[options.to], *packed, *earlier}
    prefix = options.reading.source_prefix
    inputs = [parts_folder(source.path, prefix) or source.path for source in sources]
    others = [options.reading.landmarks, options.fixes, options.detector]
    target.check_free(names, [*inputs, *others], options.overwrite)
    return names


def _is_users_name_map(folder: Path) -> bool:
    written = read_dataset_manifest(folder).get("files", [])
    return (folder / NAME_MAP).is_file() and NAME_MAP not in written


def _keeps_name_map(folder: Path, plan: SplitPlan) -> bool:
    """A source's own `classes.csv` is never replaced, so in its folder the labels must stay."""
    if not _is_users_name_map(folder):
        return False
    if plan.renumbered:
        raise UserError(
            f"This conversion gives people new labels, and would replace {folder / NAME_MAP}, "
            "which names them by their old ones. Choose another DEST."
        )
    return True


def _held_out(options: ConvertOptions) -> list[str]:
    suffix = ".bin" if options.split_by == "identity" else ""
    return [name + suffix for name in SPLITS[1:]] if options.split is not None else []


def _find_sources(
    paths: Sequence[Path], destination: Path, options: ConvertOptions
) -> list[Source]:
    if not paths:
        raise UserError("Give at least one source, and then the folder to write.")
    if options.fixes and len(paths) > 1:
        raise UserError(
            "--fixes names the images of one source, as `audit` read it. Convert each source "
            "with its own fixes and merge the results, or merge them first and audit that."
        )
    sources = []
    for path in paths:
        # In place, the parts are an earlier result, which this one replaces.
        given = before_conversion(path) if path.resolve() == destination.resolve() else path
        source = find_source(given, options.reading)
        if source.reader is FolderImages:  # In there, the dataset would pass for a person.
            check_output_folder(destination, outside=[path])
        if source.reader is OFRecordImages and parts_folder(path / "val"):
            log.warning("Only the training parts of %s are converted.", path)
        sources.append(source)
    prefix = options.reading.source_prefix
    places = {(parts_folder(each.path, prefix) or each.path).resolve() for each in sources}
    if len(places) < len(sources):
        raise UserError("One source is given twice, which would double its people. Give it once.")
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
    """A file name for each set to be copied. A name that is taken gets a number."""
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
    """Loose files are always normalised, and packed images if a size or a detector is given."""
    images, rows, marks, counts = source, None, np.zeros(len(source), np.uint8), {}
    if source.lengths is None or options.image_size or detector:
        # These are slow to load.
        from oneflow_face.data.datasets.whole_photos import check_cropped
        from oneflow_face.prepare.convert.spool import SpooledImages

        size = options.image_size or DEFAULT_IMAGE_SIZE
        if not detector:
            check_cropped(source, size, options.reading)
        # What only decides whether to go on does not make an interrupted conversion start again.
        reading = replace(options.reading, max_missing=0)
        request = repr(replace(options, overwrite=False, fixes=None, reading=reading))
        images = spooled = SpooledImages(source, size, spool, request, detector)
        rows, marks, counts = spooled.source_rows, spooled.marks, {"no_face": spooled.no_face}
        check_readable(spooled.unreadable, len(source), source.path, options.reading)
    if fixes:
        rows = np.arange(len(source)) if rows is None else rows
        images = fixed = FixedImages(images, rows, fixes)
        marks, counts = marks[~np.isin(rows, list(fixes.dropped))], counts | fixed.counts
    return _Prepared(images, marks, counts)


def _count_changes(
    ready: Sequence[_Prepared], written: np.ndarray, options: ConvertOptions
) -> dict[str, int]:
    """Count what was done to the images at the merged rows `written`, and to the sources."""
    marks = np.concatenate([each.marks for each in ready])[written]
    marked = {mark: int(np.count_nonzero(marks & mark)) for mark in Mark}
    counts = Counter[str]()
    for each in ready:
        counts.update(each.counts)
    warn_of_scaling(marked[Mark.SCALED], options.image_size or DEFAULT_IMAGE_SIZE)
    no_face = counts.pop("no_face", 0)
    facts = {"re_encoded": marked[Mark.RE_ENCODED], **counts}
    if options.detector is not None:
        from oneflow_face.inference.detector import report_faces

        facts |= report_faces(no_face, marked[Mark.SEVERAL_FACES])
    return facts


def _check_space(folder: Path, merged: MergedSources, plan: SplitPlan) -> None:
    needed = int(merged.lengths[plan.rows["train"]].sum(dtype=np.int64))
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:
        raise UserError(
            f"The dataset needs over {needed / 2**20:,.0f} MiB, and {folder} has "
            f"{usage.free / 2**20:,.0f} MiB free. Make room, or choose another DEST."
        )


def _write_splits(
    folder: Path, merged: MergedSources, plan: SplitPlan, options: ConvertOptions
) -> tuple[dict[str, dict[str, int]], dict[Path, np.ndarray], np.ndarray]:
    """Return each split's counts, the rows of each packed file or folder, and all rows written."""
    packed, written = {}, dict(plan.rows)
    facts = {name: {"images": len(rows)} for name, rows in plan.rows.items()}
    # Held-out sets come first: they are small, and they can turn out to be too small.
    for name, rows in reversed(plan.rows.items()):
        if name != "train" and options.split_by == "identity":
            facts[name]["people"] = len(np.unique(merged.people[rows]))
            path = folder / f"{name}.bin"
            paired = write_held_out(path, merged, rows, options.seed)
            facts[name]["pairs"] = len(paired) // 2
            written[name] = np.unique(paired)
            if options.to != "folders":
                packed[path] = paired
        elif options.to == "ofrecord":
            if options.shuffle:
                np.random.default_rng(options.seed).shuffle(rows)
            labels = plan.labels[merged.people[rows]]
            count = options.num_parts if name == "train" else None
            facts[name]["parts"] = write_parts(
                folder / name, merged, rows, labels, count, options.suffix_length
            )
            packed[folder / name] = rows
        elif options.to == "rec":
            packed[folder / "train.rec"] = write_recordio(folder, merged, plan)
        else:
            write_folders(folder, merged, plan)
    return facts, packed, np.concatenate(list(written.values()))


def _write_tables(
    folder: Path, merged: MergedSources, plan: SplitPlan, facts: dict[str, Any], *, with_names: bool
) -> None:
    if with_names and (plan.renumbered or merged.sources[0].names):
        columns = plan.labels[plan.people].tolist(), plan.images.tolist()
        people = zip(merged.identify(plan.people), *columns, strict=True)
        rows = ((label, name, str(source.path), count) for (name, source), label, count in people)
        write_name_map(folder / NAME_MAP, rows)
    if plan.skipped:
        write_skipped(folder / SKIPPED, plan.skipped)
    files = sorted(folder.iterdir())
    for path in files:
        atomic.sync(path)
    write_manifest(folder, {**facts, "files": [path.name for path in files]})
