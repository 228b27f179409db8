"""Pair sets for verification: a `.bin`, or a folder of validation OFRecords."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.ofrecord.records import encode_record, read_records
from oneflow_face.data.formats.pickled_pairs import read_pickled_pairs
from oneflow_face.errors import UserError
from oneflow_face.system import atomic

MAX_BIN_BYTES = 16 << 30

_PART = re.compile(r"part-(\d+)")


@dataclass(frozen=True, eq=False)
class PairSet:
    """Pair k is images 2k and 2k + 1."""

    name: str
    images: Sequence[bytes]
    """Encoded."""
    same: np.ndarray
    """Whether each pair shows one person."""


def is_pair_set(path: Path) -> bool:
    """Whether `path` is a `.bin`, or a folder of parts whose records have `issame`."""
    if not path.is_dir():
        return path.suffix.lower() == ".bin"
    records = (features for part in _parts(path) for _, features in read_records(part))
    return "issame" in next(records, {})


def read_pair_set(path: str | Path) -> PairSet:
    path = Path(path)
    if path.is_dir():
        name, (images, same) = path.name, _read_parts(_parts(path))
    elif _PART.fullmatch(path.name):
        name, (images, same) = path.parent.name, _read_parts([path])
    elif path.stat().st_size > MAX_BIN_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BIN_BYTES >> 30} GiB for a pair set.")
    else:
        name, (images, same) = path.stem, read_pickled_pairs(path)
    if len(images) != 2 * len(same):
        found = "an odd number" if len(images) % 2 else f"but flags for {len(same):,} pairs"
        raise UserError(
            f"{path} has {len(images):,} images, {found}. Each pair needs two images and one "
            "flag. Fetch or make the set again."
        )
    if not images:
        raise UserError(f"{path} holds no pairs. Make a pair set with `pairs`.")
    return PairSet(name, images, same)


def write_bin(path: Path, images: Sequence[bytes], same: Sequence[bool] | np.ndarray) -> None:
    """Write plain bytes and bools, which every trainer's loader takes."""
    _check_counts(images, same)
    # Pickle stores an object once, however many pairs it is in.
    distinct: dict[bytes, bytes] = {}
    shared = [distinct.setdefault(image, image) for image in map(bytes, images)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as temporary, temporary.open("wb") as file:
        pickle.dump((shared, [bool(flag) for flag in same]), file, protocol=4)


def write_records(folder: Path, images: Sequence[bytes], same: Sequence[bool] | np.ndarray) -> None:
    """Write `folder/part-0`: a record for each image, with the flag of its pair."""
    _check_counts(images, same)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(folder / "part-0") as temporary, temporary.open("wb") as file:
        for index, image in enumerate(images):
            file.write(encode_record({"encoded": image, "issame": int(same[index // 2])}))


def _check_counts(images: Sequence[bytes], same: Sequence[bool] | np.ndarray) -> None:
    if len(images) != 2 * len(same):
        raise ValueError(f"{len(images)} images do not make {len(same)} pairs")


def _parts(folder: Path) -> list[Path]:
    matches = filter(None, (_PART.fullmatch(path.name) for path in folder.glob("part-*")))
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _read_parts(parts: Sequence[Path]) -> tuple[list[bytes], np.ndarray]:
    images, flags = [], []
    for part in parts:
        for offset, features in read_records(part):
            match features:
                case {"encoded": [bytes() as image], "issame": [0 | 1 as flag]}:
                    images.append(image)
                    flags.append(flag)
                case _:
                    raise UserError(
                        f"{part}, offset {offset}: the record does not have one `encoded` image "
                        "and an `issame` of 0 or 1. Make validation records with `pairs`."
                    )
    return images, np.array(flags[0::2], dtype=bool)
