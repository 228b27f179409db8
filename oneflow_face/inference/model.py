"""A trained model of any kind, ready to embed images."""

from dataclasses import dataclass
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.inference.embed import Embed
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.models.spec import ModelSpec, Weights, check_weights
from oneflow_face.weights.onnx_metadata import Thresholds
from oneflow_face.weights.open import is_onnx, open_weights, require_model
from oneflow_face.weights.source import ModelSource


@dataclass(frozen=True)
class Model:
    image_size: int
    embedding_size: int
    embed: Embed
    step: int | None = None
    thresholds: Thresholds | None = None
    """Only an ONNX file gives these two. `choose_model` finds the step of other weights."""


def open_model(source: ModelSource, device: str = "auto", local_rank: int = 0) -> Model:
    """Open a run folder, a checkpoint, weights or an ONNX file. The result always takes RGB."""
    source = source.at(require_model(source.path))
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"device {device!r} is not one of auto, cpu, cuda.")
    if is_onnx(source.path):
        if source.network is not None:
            option = source.network_option(source.network)
            raise UserError(f"{source.path} holds its own network. Leave out {option}.")
        onnx = OnnxEmbedder(source, device, local_rank)
        return Model(onnx.image_size, onnx.embedding_size, onnx, onnx.step, onnx.thresholds)
    spec, weights = open_weights(source)
    return model_from_weights(spec, weights, source.path, device, local_rank)


def model_from_weights(
    spec: ModelSpec, weights: Weights, origin: Path, device: str = "auto", local_rank: int = 0
) -> Model:
    from oneflow_face.engines.torch.backbone.embedder import Embedder

    check_shapes(spec, weights, origin)
    return Model(spec.image_size, spec.embedding_size, Embedder(spec, weights, device, local_rank))


def check_shapes(spec: ModelSpec, weights: Weights, origin: Path | str) -> None:
    """Refuse weights that the network of `spec` cannot load, and name their `origin`."""
    try:
        check_weights(weight_shapes(spec), weights)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """List the weights' shapes without allocating them, as a damaged file may claim any size."""
    import torch

    from oneflow_face.models.build import build_backbone

    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in build_backbone(spec).state_dict().items()}
