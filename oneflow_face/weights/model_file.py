"""The model file: a backbone's state dict in safetensors, with what is needed to rebuild it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.system.atomic import replacing

METADATA_KEY = "oneflow_face.model"
VERSION = 1


def model_bytes(spec: ModelSpec, weights: Weights) -> bytes:
    """Equal models give equal bytes."""
    metadata = {METADATA_KEY: json.dumps({"version": VERSION, **asdict(spec)})}
    # safetensors copies an array's memory as it lies, whatever its strides say.
    arrays = {key: np.asarray(array, order="C") for key, array in weights.items()}
    return safetensors.numpy.save(arrays, metadata)


def save_model(path: Path, spec: ModelSpec, weights: Weights) -> None:
    """Write the file whole or not at all."""
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(model_bytes(spec, weights))


def read_safetensors(path: Path) -> tuple[dict[str, str], Weights]:
    try:
        with safetensors.safe_open(str(path), framework="np") as file:
            names = file.keys()
            return file.metadata() or {}, {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise UserError(
            f"{path} cannot be read as safetensors ({error}). If it is a copy, copy it again."
        ) from error


def parse_spec(text: str, path: Path) -> ModelSpec:
    try:
        fields: dict[str, Any] = dict(json.loads(text))
        version = fields.pop("version")
        if version != VERSION:
            raise UserError(
                f"it has model format {version}, and this program reads {VERSION}. "
                "Upgrade oneflow-face."
            )
        return ModelSpec(**fields)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{path}: its description of the network is damaged ({error}). Use another copy."
        ) from error
