"""The dataset's `.bin` sets: those that its sources bring, and those of held-out people."""

import logging
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.source import Source
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.catalogue import Catalogue

log = logging.getLogger(__name__)

_FOLDS = 10


def name_pair_sets(
    sources: Sequence[Source], destination: Path, reserved: Collection[str]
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


def copy_pair_sets(folder: Path, named: dict[str, Path]) -> None:
    for name, path in named.items():
        shutil.copyfile(path, folder / name)


def write_held_out(path: Path, catalogue: Catalogue, rows: np.ndarray, seed: int) -> int:
    """Write balanced pairs of the images at `rows`, and return how many."""
    # Imported here, so that a plain conversion does not wait for image libraries.
    from oneflow_face.data.datasets.pairing import draw_pairs
    from oneflow_face.data.formats.pairs import write_bin

    try:
        first, second, same = draw_pairs(catalogue.people[rows], None, _FOLDS, seed)
    except UserError as error:
        raise UserError(
            f"Too few people are held out for {path.name}: {error} "
            "A larger share in --split, or --min-images, does that."
        ) from None
    write_bin(path, catalogue.read(rows[np.column_stack([first, second]).ravel()]), same)
    return len(same)
