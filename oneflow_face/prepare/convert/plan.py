"""Decide which images a conversion writes, into which split, and under which label."""

import logging
from dataclasses import dataclass

import numpy as np

from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.datasets.missing import check_readable
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.merge import MergedSources
from oneflow_face.prepare.convert.options import ConvertOptions
from oneflow_face.prepare.convert.split import split_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitPlan:
    rows: dict[str, np.ndarray]
    """The rows of the `MergedSources` that go into each split."""
    people: np.ndarray
    """The people who are trained on, in the order of their labels."""
    images: np.ndarray
    """The number of training images of each of `people`."""
    labels: np.ndarray
    """The new label of each person in the sources, or -1 for one who is not trained on."""
    renumbered: bool
    skipped: list[Skipped]


def make_plan(merged: MergedSources, options: ConvertOptions) -> SplitPlan:
    rows, skipped = _usable_rows(merged, options.min_images, options.reading)
    splits = {"train": rows}
    if shares := options.shares:
        splits, copies = split_rows(merged, rows, shares, by=options.split_by, seed=options.seed)
        skipped += copies
    people, images = count_labels(merged.people[splits["train"]])
    renumbered = (
        options.renumber
        or len(merged.sources) > 1
        or not merged.sources[0].numbered
        or len(people) < len(merged.source_labels)
    )
    labels = np.full(len(merged.source_labels), -1, np.int32)
    labels[people] = np.arange(len(people)) if renumbered else merged.source_labels
    if (rows_needed := int(labels.max()) + 1) > len(people):
        log.warning(
            f"The labels run to {rows_needed - 1}, but only {len(people)} are in use, so the head "
            f"would have {rows_needed - len(people)} idle rows. Add --renumber to close the gaps."
        )
    return SplitPlan(splits, people, images, labels, renumbered, skipped)


def _usable_rows(
    merged: MergedSources, min_images: int, reading: SourceOptions
) -> tuple[np.ndarray, list[Skipped]]:
    skipped = [entry for source in merged.sources for entry in source.skipped]
    for source in merged.sources:
        rows = np.flatnonzero(source.lengths == 0).tolist()
        empty = [Skipped(source.locate(row), "the image is empty") for row in rows]
        check_readable(empty, len(source), source.path, reading)
        skipped += empty
    usable = merged.lengths > 0
    if not usable.any():
        example = f" ({skipped[-1].where}: {skipped[-1].reason})" if skipped else ""
        raise UserError(f"None of the images can be read{example}. Check the source.")
    if min_images > 1:
        counts = np.bincount(merged.people[usable], minlength=len(merged.source_labels))
        if counts.max() < min_images:
            raise UserError(
                f"Nobody has {min_images} images; the most is {counts.max()}. Lower --min-images."
            )
        present = np.bincount(merged.people, minlength=len(counts)) > 0
        few = np.flatnonzero(present & (counts < min_images))
        skipped += [
            Skipped(f"{source.path}: {name}", f"a person with {count} of {min_images} images")
            for (name, source), count in zip(merged.identify(few), counts[few], strict=True)
        ]
        usable &= (counts >= min_images)[merged.people]
    return np.flatnonzero(usable), skipped
