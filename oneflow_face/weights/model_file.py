"""The model file: a backbone's state dict in safetensors, with what is needed to rebuild it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.system.atomic import replacing
from oneflow_face.weights.bfloat16 import to_float32

METADATA_KEY = "oneflow_face.model"
SAVED_KEY = "oneflow_face.saved"
"""The metadata key of the step and the checksum, which a file need not have."""
VERSION = 2
"""The latest format that is read. A file is written in the lowest that can describe it."""
_SAVED_VERSION = 1
_TYPES = {"BOOL": "?", "U8": "u1", "I8": "i1"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FI" for bits in (16, 32, 64)
}


def model_bytes(spec: ModelSpec, weights: Weights, step: int | None = None) -> bytes:
    """Serialise a model, so that equal models give equal bytes."""
    fields = {"version": spec.format_version, **asdict(spec)}
    if spec.format_version == 1:
        del fields["input_mean"]
    description = json.dumps(fields)
    # safetensors copies an array's memory as it lies, whatever its strides say.
    arrays = {key: np.asarray(array, order="C") for key, array in weights.items()}
    checksum = _checksum(description, step, arrays)
    saved = {"version": _SAVED_VERSION, "step": step, "sha256": checksum}
    metadata = {METADATA_KEY: description, SAVED_KEY: json.dumps(saved)}
    return _with_metadata(safetensors.numpy.save(arrays), metadata)


def _with_metadata(data: bytes, metadata: dict[str, str]) -> bytes:
    """Add the metadata to the header in a fixed order, where safetensors would use a random one."""
    end = 8 + int.from_bytes(data[:8], "little")
    fields = {"__metadata__": metadata, **json.loads(data[8:end])}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(data)[end:]])


def _checksum(description: str, step: int | None, arrays: Weights) -> str:
    layout = [(key, arrays[key].dtype.name, arrays[key].shape) for key in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([description, step, layout]).encode())
    for key in sorted(arrays):
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()


def save_model(path: Path, spec: ModelSpec, weights: Weights, step: int | None = None) -> None:
    """Write the file whole or not at all."""
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(model_bytes(spec, weights, step))


def read_safetensors(path: Path) -> tuple[dict[str, str], Weights]:
    """Return the metadata and the arrays, checked against the file's checksum if it has one."""
    with _opened(path) as file:
        metadata, names = file.metadata() or {}, file.keys()
        types = {file.get_slice(name).get_dtype() for name in names}
        if odd := sorted(types - {"BF16", *_TYPES}):
            raise UserError(
                f"{path} holds numbers of type {odd[0]}, which are not read. "
                "Save it in float32, float16 or bfloat16."
            )
        if "BF16" in types:
            arrays = _with_bfloat16(path)
        else:
            arrays = {name: file.get_tensor(name) for name in names}
    step, checksum = _parse_saved(metadata, path)
    if checksum is not None and checksum != _checksum(metadata.get(METADATA_KEY, ""), step, arrays):
        raise UserError(
            f"{path} does not match its checksum, so it has changed since it was written. "
            "Copy it again, or use one of the run's checkpoints."
        )
    return metadata, arrays


def _with_bfloat16(path: Path) -> Weights:
    """Read the tensors from their raw bytes, since safetensors cannot give NumPy bfloat16."""
    types = {"BF16": "<u2", **_TYPES}
    return {
        name: to_float32(np.frombuffer(each["data"], types[each["dtype"]])).reshape(each["shape"])
        for name, each in safetensors.deserialize(path.read_bytes())
    }


def read_step(path: Path) -> int | None:
    """Read the training step from the file's header, if it records one."""
    with _opened(path) as file:
        return _parse_saved(file.metadata() or {}, path)[0]


def has_checksum(path: Path) -> bool:
    with _opened(path) as file:
        return SAVED_KEY in (file.metadata() or {})


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(str(path), framework="np") as file:
            yield file
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise UserError(
            f"{path} cannot be read as safetensors ({error}). If it is a copy, copy it again."
        ) from error


def _parse_saved(metadata: dict[str, str], path: Path) -> tuple[int | None, str | None]:
    if SAVED_KEY not in metadata:
        return None, None
    with suppress(ValueError, RecursionError):
        match json.loads(metadata[SAVED_KEY]):
            case {"version": int(version)} if version > _SAVED_VERSION:
                raise UserError(f"{path} has model format {version}. Upgrade oneflow-face.")
            case {"step": int() | None as step, "sha256": str(checksum)}:
                return step, checksum
    raise UserError(f"{path}: its step and checksum are damaged. Use another copy.")


def parse_spec(text: str, path: Path) -> ModelSpec:
    try:
        fields: dict[str, Any] = dict(json.loads(text))
        version = fields.pop("version")
        if version not in range(1, VERSION + 1):
            raise UserError(
                f"it has model format {version}, and this program reads up to {VERSION}. "
                "Upgrade oneflow-face."
            )
        return ModelSpec(**fields)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{path}: its description of the network is damaged ({error}). Use another copy."
        ) from error
