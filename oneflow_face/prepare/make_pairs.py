"""Making a pair set, or rewriting one in the other format."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oneflow_face.data.datasets.pairing import check_kinds, deal_folds, is_balanced
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set, write_bin, write_records
from oneflow_face.errors import UserError
from oneflow_face.prepare.pair_sources import Gathered, drawn_pairs, listed_pairs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairsReport:
    pairs: int
    matching: int
    resized: int
    reordered: bool
    skipped: list[str]


def make_pairs(
    source: Path,
    destination: Path,
    *,
    images: Path | None = None,
    count: int | None = None,
    folds: int = 10,
    seed: int = 0,
    image_size: int | None = None,
    balance: bool | None = None,
    overwrite: bool = False,
) -> PairsReport:
    """Write a `.bin`, or validation records if `destination` is the name of a folder.

    `balance` deals uneven folds again. Unset, a list gets that and a pair set keeps its order.
    """
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a folder of people, a list or a .bin.")
    _check_destination(destination, overwrite)
    size = image_size or 112
    if is_pair_set(source):
        _refuse("a pair set", {"--images": images, "--count": count, "--image-size": image_size})
        pair_set = read_pair_set(source)
        gathered = Gathered(pair_set.images, pair_set.same)
    elif source.is_dir() or source.suffix.lower() == ".rec":
        _refuse("a dataset", {"--images": images, "--keep-order": balance is False})
        gathered = drawn_pairs(source, count, folds, seed, size)
    else:
        _refuse("a list of pairs", {"--count": count})
        gathered = listed_pairs(source, images or source.parent, size)
        balance = balance is not False
    encoded, same = gathered.images, gathered.same
    check_kinds(same, folds, str(source))
    if gathered.resized:
        log.warning(
            f"{gathered.resized:,} images are not {size}x{size}, and are resized to fit. "
            "They are not aligned: crop them as the training images were cropped."
        )
    if reordered := bool(balance) and not is_balanced(same, folds):
        order = deal_folds(same, folds, seed)
        encoded, same = [encoded[2 * pair + side] for pair in order for side in (0, 1)], same[order]
    write = write_bin if destination.suffix.lower() == ".bin" else write_records
    write(destination, encoded, same)
    skipped = list(gathered.skipped)
    return PairsReport(len(same), int(same.sum()), gathered.resized, reordered, skipped)


def _check_destination(destination: Path, overwrite: bool) -> None:
    if destination.suffix.lower() == ".bin":
        usable, taken = not destination.is_dir(), destination.exists()
    else:
        inside = [path.name for path in destination.glob("[!.]*")]
        taken = inside == ["part-0"] and is_pair_set(destination)
        usable = taken or not (inside or destination.is_file())
    if not usable:
        raise UserError(f"{destination} holds something other than a pair set. Choose a new name.")
    if taken and not overwrite:
        raise UserError(f"{destination} exists. Choose another name, or add --overwrite.")


def _refuse(kind: str, options: Mapping[str, object]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise UserError(f"{given[0]} has no effect when the source is {kind}. Leave it out.")
