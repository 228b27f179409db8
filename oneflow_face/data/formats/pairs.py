"""Pair sets for verification: a `.bin`, or a folder of validation OFRecords.

A `.bin` is a pickle, in any dialect that Python 2, Python 3 and NumPy write. NumPy's own
constructors never see it. Stand-ins keep an array as the bytes that the file holds for it, so no
shape in the file can claim memory.
"""

import functools
import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.formats.ofrecord.records import encode_record, read_records
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.safe_pickle import Allowed, read_pickle

MAX_BIN_BYTES = 16 << 30

_PART = re.compile(r"part-(\d+)")


@dataclass(frozen=True, eq=False)
class PairSet:
    """Pair k is images 2k and 2k + 1."""

    name: str
    images: Sequence[bytes]
    """The images' encoded files."""
    same: np.ndarray
    """Whether each pair shows one person."""


def is_pair_set(path: Path) -> bool:
    """Tell whether `path` is a `.bin`, or a folder of parts whose records have `issame`."""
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
        name, (images, same) = path.stem, _read_bin(path)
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


def _read_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """Return the encoded images and the bool flags of a `.bin`."""
    with path.open("rb") as file:
        loaded = read_pickle(file, _stand_ins(), str(path))
    match loaded:
        case [list() | tuple() as images, list() | tuple() | _Array() as flags]:
            return _images(images, path), _flags(flags, path)
    raise UserError(f"{path} does not hold (images, flags). Make a pair set with `pairs`.")


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        if code not in ("u1", "b1", b"u1", b"b1"):
            raise ValueError("it holds an array that is neither uint8 nor bool")

    def __setstate__(self, state: object) -> None:
        """Single bytes have no byte order to restore."""


class _Array:
    def __init__(self, data: object = None) -> None:
        self.data = data

    def __setstate__(self, state: tuple) -> None:
        self.data = state[-1]


def _bytes(data: Any = b"", encoding: object = None) -> bytes:
    """Stand in for `bytes`, `bytearray` and `_codecs.encode`. Pickle stores bytes as Latin-1."""
    if isinstance(data, str):
        return data.encode("latin1")
    if isinstance(data, bytes):
        return data
    raise ValueError(f"it holds {type(data).__name__} in place of bytes")


def _stand_ins() -> Allowed:
    # The cache keeps a string that is named many times from being copied many times.
    as_bytes = functools.cache(_bytes)
    allowed: dict[tuple[str, str], Any] = {
        ("_codecs", "encode"): as_bytes,
        ("numpy", "dtype"): _Dtype,
        ("numpy", "ndarray"): None,
    }
    for builtins in ("builtins", "__builtin__"):
        allowed[builtins, "bytes"] = allowed[builtins, "bytearray"] = as_bytes
    for core in ("numpy.core", "numpy._core"):
        allowed[f"{core}.multiarray", "_reconstruct"] = lambda *_: _Array()
        allowed[f"{core}.multiarray", "scalar"] = lambda _, data: data != b"\0"
        allowed[f"{core}.numeric", "_frombuffer"] = lambda data, *_: _Array(data)
    return allowed


def _images(items: list | tuple, path: Path) -> list[bytes]:
    # An image that is in several pairs stays one object.
    frozen: dict[int, bytes] = {}
    images = []
    for index, item in enumerate(items):
        data = item.data if isinstance(item, _Array) else item
        if not isinstance(data, bytes | bytearray):
            raise UserError(
                f"{path}: image {index} is {type(data).__name__}, not the bytes of an image "
                "file. Make a pair set with `pairs`."
            )
        if id(data) not in frozen:
            frozen[id(data)] = bytes(data)
            if isinstance(data, bytearray):
                data.clear()
        images.append(frozen[id(data)])
    return images


def _flags(items: list | tuple | _Array, path: Path) -> np.ndarray:
    values = items.data if isinstance(items, _Array) else items
    if not isinstance(values, list | tuple | bytes | bytearray) or not all(
        isinstance(value, int | float) and value in (0, 1) for value in values
    ):
        raise UserError(f"{path}: the flags are not all True or False. Make the set again.")
    return np.array(list(values), dtype=bool)
