"""OneFlow's folders of tensors, as `flow.save` writes them. OneFlow itself is not needed.

A tensor is a subfolder with raw bytes in `out`, and its shape and type as text in `meta`. Up to
OneFlow 0.5 the subfolder has the tensor's name. After that, `pickled_data` holds the names.
"""

import math
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import Weights
from oneflow_face.system.atomic import sync
from oneflow_face.system.safe_pickle import read_pickle
from oneflow_face.system.text import read_text
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.foreign.state_dict import find_backbone
from oneflow_face.weights.source import ModelSource

PICKLE_FILE = "pickled_data"
DONE_FILE = "snapshot_done"

_TYPES = {
    "kFloat": "<f4",
    "kDouble": "<f8",
    "kFloat16": "<f2",
    "kBFloat16": "<u2",
    "kInt32": "<i4",
    "kInt64": "<i8",
}


class _Stored:
    """Stands in for a pickled tensor, whose state is the name of its subfolder."""

    subfolder: object = None

    def __setstate__(self, state: dict[str, object]) -> None:
        self.subfolder = state["path"]


_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("oneflow", "Tensor"): _Stored,
    ("oneflow.nn", "Parameter"): _Stored,
    ("oneflow._oneflow_internal", "Tensor"): _Stored,
    ("oneflow._oneflow_internal.nn", "Parameter"): _Stored,
}


def tensor_folders(folder: Path) -> dict[str, Path]:
    return {found.parent.name: found.parent for found in sorted(folder.glob("*/out"))}


def read_oneflow_folder(source: ModelSource) -> Weights:
    """Read the backbone of a `flow.save` folder, and not the head, which can be far larger."""
    if (source.path / PICKLE_FILE).is_file():
        tensors = _pickled_tensors(source)
    else:
        tensors = find_backbone(tensor_folders(source.path), Path, source)
    return {key: read_tensor(subfolder) for key, subfolder in tensors.items()}


def _pickled_tensors(source: ModelSource) -> dict[str, Path]:
    folder, path = source.path, source.path / PICKLE_FILE
    with path.open("rb") as file:
        saved = read_pickle(file, _ALLOWED, str(path), encoding="utf-8")
    if not isinstance(saved, dict) or saved.get("protocol_version") != 1:
        raise UserError(f"{path} is not version 1 of flow.save. Save it with OneFlow 0.6 to 0.9.")
    present = tensor_folders(folder)
    tensors = {}
    for key, stored in find_backbone(saved.get("data"), _Stored, source).items():
        if not isinstance(stored.subfolder, str) or stored.subfolder not in present:
            raise UserError(
                f"{path} puts {key} in {stored.subfolder!r}, which is no tensor in {folder}. "
                "Copy the whole folder again."
            )
        tensors[key] = present[stored.subfolder]
    return tensors


def read_tensor(subfolder: Path, *, needs_meta: bool = True) -> np.ndarray:
    """Read one tensor. Without `meta`, which OneFlow's oldest saver omits, it is flat float32."""
    data, meta = subfolder / "out", subfolder / "meta"
    size = data.stat().st_size
    shape, kind = _read_meta(meta) if needs_meta or meta.exists() else ((size // 4,), "kFloat")
    expected = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize
    if size != expected or not size:
        raise UserError(
            f"{data} has {size} bytes, which is not a whole {kind} tensor of shape {shape}. "
            "Copy the whole folder again."
        )
    return to_float32(np.fromfile(data, _TYPES[kind])).reshape(shape)


def _read_meta(path: Path) -> tuple[tuple[int, ...], str]:
    text = read_text(path) if path.is_file() else ""
    kind = re.search(r"data_type:\s*(\w+)", text)
    if kind is None or kind[1] not in _TYPES:
        raise UserError(
            f"{path} is missing, or names none of the types {', '.join(_TYPES)}. "
            "Copy the whole folder again."
        )
    return tuple(map(int, re.findall(r"dim:\s*(\d{1,18})", text))), kind[1]


def write_oneflow_folder(folder: Path, weights: Weights) -> None:
    """Write the layout without a pickle, which `flow.load` opens from 0.5 on."""
    kinds = {np.dtype(code): kind for kind, code in _TYPES.items()}
    folder.mkdir()
    for key, array in weights.items():
        subfolder = folder / key
        subfolder.mkdir()
        dims = "".join(f"  dim: {side}\n" for side in array.shape)
        (subfolder / "meta").write_text(f"shape {{\n{dims}}}\ndata_type: {kinds[array.dtype]}\n")
        (subfolder / "out").write_bytes(array.tobytes())
    for path in folder.rglob("*"):
        sync(path)
    (folder / DONE_FILE).touch()


def is_plain_oneflow_folder(folder: Path) -> bool:
    """Whether the folder holds nothing but what `write_oneflow_folder` writes."""
    return all(
        path.name == DONE_FILE or (re.fullmatch(r"[\w.]+", path.name) and (path / "out").is_file())
        for path in folder.iterdir()
    )
