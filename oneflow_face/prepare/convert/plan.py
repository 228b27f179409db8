"""Which images go into which split, under which label."""

import logging
from dataclasses import dataclass

import numpy as np

from oneflow_face.data.datasets.census import count_labels
from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.catalogue import Catalogue
from oneflow_face.prepare.convert.options import ConvertOptions
from oneflow_face.prepare.convert.splits import checked_shares, split_images, split_people

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitPlan:
    rows: dict[str, np.ndarray]
    """The catalogue's rows in each split."""
    people: np.ndarray
    """Those who are trained on, in the order of their labels."""
    images: np.ndarray
    """How many training images each of them has."""
    labels: np.ndarray
    """The label of each person of the catalogue, or -1."""
    renumbered: bool
    skipped: list[Skipped]


def make_plan(catalogue: Catalogue, options: ConvertOptions) -> SplitPlan:
    rows, skipped = _usable_rows(catalogue, options.min_images)
    splits = {"train": rows}
    if options.split is not None:
        shares = checked_shares(options.split)
        if options.split_by == "identity":
            chosen = split_people(catalogue.people[rows], shares, options.seed)
        else:
            chosen = split_images(catalogue, rows, shares, options.seed)
        splits = {name: rows[chosen == at] for at, name in enumerate(SPLITS) if shares[at]}
    people, images = count_labels(catalogue.people[splits["train"]])
    renumbered = (
        options.renumber
        or len(catalogue.sources) > 1
        or not catalogue.sources[0].numbered
        or len(people) < len(catalogue.source_labels)
    )
    labels = np.full(len(catalogue.source_labels), -1, np.int32)
    labels[people] = np.arange(len(people)) if renumbered else catalogue.source_labels
    if (rows_needed := int(labels.max()) + 1) > len(people):
        log.warning(
            "The labels run to %d, but only %d are in use, so the head would have %d idle rows. "
            "Add --renumber to close the gaps.",
            *(rows_needed - 1, len(people), rows_needed - len(people)),
        )
    return SplitPlan(splits, people, images, labels, renumbered, skipped)


def _usable_rows(catalogue: Catalogue, min_images: int) -> tuple[np.ndarray, list[Skipped]]:
    skipped = [entry for source in catalogue.sources for entry in source.skipped]
    for source in catalogue.sources:
        empty = np.flatnonzero(source.lengths == 0).tolist()
        skipped += [Skipped(source.locate(row), "the image is empty") for row in empty]
    usable = catalogue.lengths > 0
    if not usable.any():
        example = f" ({skipped[-1].where}: {skipped[-1].reason})" if skipped else ""
        raise UserError(f"None of the images can be read{example}. Check the source.")
    if min_images > 1:
        counts = np.bincount(catalogue.people[usable], minlength=len(catalogue.source_labels))
        if counts.max() < min_images:
            raise UserError(
                f"Nobody has {min_images} images; the most is {counts.max()}. Lower --min-images."
            )
        few = np.flatnonzero(counts < min_images)
        skipped += [
            Skipped(f"{source.path}: {name}", f"a person with {count} of {min_images} images")
            for (name, source), count in zip(catalogue.identify(few), counts[few], strict=True)
        ]
        usable &= (counts >= min_images)[catalogue.people]
    return np.flatnonzero(usable), skipped
