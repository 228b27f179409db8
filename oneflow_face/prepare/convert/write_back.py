"""The way back: writing the training images as RecordIO, or as a folder per person."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.image_folder import natural_order
from oneflow_face.data.formats.recordio import records as recordio
from oneflow_face.data.images.decode import ImageError, image_shape
from oneflow_face.prepare.convert.catalogue import Catalogue
from oneflow_face.prepare.convert.plan import SplitPlan
from oneflow_face.prepare.convert.write_parts import chunks
from oneflow_face.system.progress import progress

_SUFFIXES = {b"\x89P": ".png", b"BM": ".bmp", b"RI": ".webp", b"P2": ".pgm", b"P5": ".pgm"}
_SUFFIXES |= {b"P3": ".ppm", b"P6": ".ppm"}
# What some file system forbids, or what would hide the folder from a scan.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|^_(?=_MACOSX$)|^@(?=eaDir$)')
_NAME_BYTES = 200


def write_recordio(folder: Path, catalogue: Catalogue, plan: SplitPlan) -> None:
    try:
        shape = image_shape(catalogue.read(plan.rows["train"][:1])[0])
    except ImageError:
        shape = (112, 112)
    recordio.write_dataset(folder, _by_label(catalogue, plan), shape)


def write_folders(folder: Path, catalogue: Catalogue, plan: SplitPlan) -> None:
    groups = groupby(_by_label(catalogue, plan), itemgetter(0))
    for name, (_, samples) in zip(_folder_names(catalogue, plan), groups, strict=True):
        (folder / name).mkdir()
        for number, (_, image) in enumerate(samples):
            (folder / name / f"{number:04}{_SUFFIXES.get(image[:2], '.jpg')}").write_bytes(image)


def _by_label(catalogue: Catalogue, plan: SplitPlan) -> Iterator[tuple[int, bytes]]:
    rows = plan.rows["train"]
    rows = rows[np.argsort(catalogue.people[rows], kind="stable")]
    with progress("Writing train", len(rows)) as advance:
        for chunk in chunks(catalogue, rows):
            labels = plan.labels[catalogue.people[rows[chunk]]].tolist()
            yield from zip(labels, catalogue.read(rows[chunk]), strict=True)
            advance(len(labels))


def _folder_names(catalogue: Catalogue, plan: SplitPlan) -> list[str]:
    """People's own names if reading them back gives the same order; else the label goes first."""
    names = [
        _UNSAFE.sub("_", name).encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
        for name, _ in catalogue.identify(plan.people)
    ]
    distinct = len({name.casefold() for name in names if name}) == len(names)
    if distinct and natural_order(names) == names:
        return names
    return [f"{label}_{name}" for label, name in zip(plan.labels[plan.people], names, strict=True)]
