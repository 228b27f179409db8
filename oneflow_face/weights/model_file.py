"""The model file: a backbone's state dict in safetensors, with what is needed to rebuild it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oneflow_face.errors import UserError
from oneflow_face.models.registry import OWN, Network, network_named
from oneflow_face.system.atomic import replacing

Weights = dict[str, np.ndarray]

METADATA_KEY = "oneflow_face.model"
VERSION = 1
INPUT_MEAN = 127.5
FC_TYPES = ("E", "FC", "GDC")
MAX_BLOCKS = 1000


@dataclass(frozen=True)
class ModelSpec:
    """One backbone. Fields that are left at their empty default take the network's own value."""

    network: str
    embedding_size: int = 512
    fc_type: str = ""
    net_blocks: tuple[int, ...] = ()
    image_size: int = 112
    dropout: float = 0.0
    bn_eps: float = 0.0
    embedding_bn_eps: float = 0.0
    input_std: float = 127.5
    """The input is `(x - 127.5) / input_std`, for RGB values x from 0 to 255."""
    activation: str = "prelu"

    def __post_init__(self) -> None:
        network = network_named(self.network)
        object.__setattr__(self, "net_blocks", tuple(self.net_blocks or network.blocks))
        for name in ("fc_type", "bn_eps", "embedding_bn_eps"):
            object.__setattr__(self, name, getattr(self, name) or getattr(network, name))
        self._check_blocks(network)
        self._check_layers(network)

    def _check_blocks(self, network: Network) -> None:
        blocks = self.net_blocks
        if self.network != "y1":
            if blocks != network.blocks:
                raise UserError(
                    f"net_blocks={blocks} is set, but only y1 takes it and the network is "
                    f"{self.network}. Remove net_blocks, or use network=y1."
                )
        elif len(blocks) != 4 or not all(1 <= count <= MAX_BLOCKS for count in blocks):
            raise UserError(f"net_blocks={blocks} must be four counts from 1 to {MAX_BLOCKS}.")

    def _check_layers(self, network: Network) -> None:
        if self.image_size < network.smallest_image:
            raise UserError(
                f"image_size={self.image_size} is too small for {self.network}. "
                f"Use at least {network.smallest_image}."
            )
        if self.fc_type and not network.fc_type:
            raise UserError(
                f"fc_type={self.fc_type} is set, but {self.network} has its own embedding layer. "
                "Remove fc_type."
            )
        if self.fc_type and self.fc_type not in FC_TYPES:
            raise UserError(f"fc_type={self.fc_type!r} is not one of {', '.join(FC_TYPES)}.")
        if self.dropout and network.family == OWN:
            raise UserError(
                f"dropout={self.dropout} cannot reach inside {self.network}. "
                "Remove it, and put the dropout in the module."
            )
        if self.activation not in ("prelu", "relu"):
            raise UserError(f"activation={self.activation!r} is neither prelu nor relu.")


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


def read_model(path: Path) -> tuple[ModelSpec, Weights]:
    metadata, weights = read_safetensors(path)
    if METADATA_KEY not in metadata:
        raise UserError(f"{path} does not say which network it holds. Give a model.safetensors.")
    return parse_spec(metadata[METADATA_KEY], path), weights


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
