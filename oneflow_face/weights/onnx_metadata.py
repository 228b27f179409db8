"""The metadata by which an exported ONNX file says how to use it, and its checksums."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Annotated, Any

import pydantic

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

PRODUCER = "oneflow-face"
METADATA_VERSION = 2
CHECKSUM_KEY = "weights_sha256"
THRESHOLDS_KEY = "thresholds"
MEAN_FACE_SIDE = 32
_INPUT_KEYS = ("colour_order", "input_mean", "input_std", "landmark_template")

_MEAN_FACE = f"^[0-9a-f]{{{2 * MEAN_FACE_SIDE**2}}}$"
_Rate = Annotated[float, pydantic.Field(ge=0, le=1)]


class Threshold(pydantic.BaseModel, frozen=True, strict=True):
    far: _Rate
    threshold: pydantic.FiniteFloat
    """Two faces count as one person if their cosine is above this."""
    tar: _Rate
    far_interval: list[_Rate]
    tar_interval: list[_Rate]


class Thresholds(pydantic.BaseModel, frozen=True, strict=True):
    function_sha256: str
    """The `function_checksum` of what was measured."""
    set: dict[str, str | int | None]
    """The checksum and the counts of the set that was used."""
    points: Annotated[list[Threshold], pydantic.Field(min_length=1)]
    mean_face: Annotated[str, pydantic.Field(pattern=_MEAN_FACE)] | None
    """The set's mean image, as grey bytes in hexadecimal. It is None if a detector aligned them."""


def own_metadata(model: Any, path: Path) -> dict[str, str]:
    """Return a ModelProto's metadata if this program wrote it. Others use such keys otherwise."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    stated = metadata.get("metadata_version", "")
    if not (CHECKSUM_KEY in metadata and stated):
        return {}
    if stated not in map(str, range(1, METADATA_VERSION + 1)):
        raise UserError(
            f"{path} has metadata format {stated[:20]}, and this program reads up to "
            f"{METADATA_VERSION}. Upgrade oneflow-face."
        )
    return metadata


def stated_step(metadata: dict[str, str]) -> int | None:
    step = metadata.get("step", "")
    return int(step) if step.isdecimal() and len(step) < 20 else None


def valid_thresholds(model: Any, path: Path) -> Thresholds | None:
    """Return the thresholds unless they are stale, as after a tool that keeps the metadata."""
    if (text := own_metadata(model, path).get(THRESHOLDS_KEY)) is None:
        return None
    try:
        stored = Thresholds.model_validate_json(text)
    except pydantic.ValidationError:
        raise UserError(f"the thresholds in {path} are damaged. Copy the file again.") from None
    if stored.function_sha256 != function_checksum(model, path.parent):
        log.warning(
            "%s has changed since its thresholds were measured, so they are not used. Measure "
            "them again with `export` and --thresholds-from.",
            path,
        )
        return None
    return stored


def threshold_fields(thresholds: Thresholds | None) -> dict[str, Any]:
    """Return the fields by which `export` and `inspect` show a file's thresholds."""
    fields = thresholds.model_dump() if thresholds else {}
    return {
        "threshold_set": fields.get("set"),
        "thresholds": fields.get("points"),
        "mean_face": thresholds and thresholds.mean_face is not None,
    }


def function_checksum(model: Any, folder: Path | None = None) -> str:
    """Hash what decides a ModelProto's embeddings: its stated input, its graph and its weights."""
    from onnx import numpy_helper

    metadata, graph = {entry.key: entry.value for entry in model.metadata_props}, model.graph
    shapes = [[side.dim_value for side in each.type.tensor_type.shape.dim] for each in graph.input]
    outline = [
        [metadata.get(key) for key in _INPUT_KEYS],
        [shape[1:] for shape in shapes],
        [each.name for each in graph.output],
        [(each.domain, each.version) for each in model.opset_import],
        [(tensor.name, tensor.data_type, list(tensor.dims)) for tensor in graph.initializer],
    ]
    digest = hashlib.sha256(json.dumps(outline).encode())
    for part in (*graph.node, *model.functions, *graph.sparse_initializer):
        digest.update(part.SerializeToString(deterministic=True))
    for tensor in graph.initializer:
        digest.update(numpy_helper.to_array(tensor, str(folder or "")).tobytes())
    return digest.hexdigest()


def weights_checksum(model: Any, folder: Path | None = None) -> str:
    """Hash a ModelProto's initializers, whether they lie in it or as external data in `folder`.

    Only `inspect --verify` compares the hash, since graph optimisers change a file's weights and
    keep its metadata.
    """
    from onnx import external_data_helper

    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        digest.update(tensor.raw_data)
    return digest.hexdigest()
