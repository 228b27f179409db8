"""The pickle inside a `.bin`, in each dialect that Python 2, Python 3 and NumPy write.

NumPy's own constructors never see the file. Stand-ins keep an array as the bytes that the file
holds for it, so no shape in the file can claim memory.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.system.safe_pickle import Allowed, read_pickle


def read_pickled_pairs(path: Path) -> tuple[list[bytes], np.ndarray]:
    """The encoded images and the bool flags of a `.bin`."""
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
    """What `bytes`, `bytearray` and `_codecs.encode` make of pickled bytes, which are Latin-1."""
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
