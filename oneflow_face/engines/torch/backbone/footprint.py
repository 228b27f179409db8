"""What a backbone costs, found by running it on tensors that have shapes and no values."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from oneflow_face.engines.backend import Footprint
from oneflow_face.engines.torch.backbone.cpu_convolutions import suits_winograd
from oneflow_face.engines.winograd_shapes import scratch_values
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import ModelSpec

log = logging.getLogger(__name__)

_BATCH = 2  # BatchNorm needs more than one image.

Sizes = dict[int, int]
"""Counts of values, keyed by the tensor that owns the memory, so that views count once."""


@cache
def footprint(spec: ModelSpec) -> Footprint | None:
    """Trace a backbone. Returns None if it needs its tensors' values, as a user's own may."""
    with torch.device("meta"):
        backbone = build_backbone(spec)
        try:
            return _trace(backbone, torch.empty(_BATCH, 3, spec.image_size, spec.image_size))
        except Exception as error:
            log.info("The memory of %s cannot be planned from shapes: %s", spec.network, error)
            return None


def _trace(backbone: Any, x: Any) -> Footprint:
    saved: list[list[Tensor]] = []
    entries: list[Tensor] = []
    borders: list[Tensor] = []
    multiplies: list[int] = []

    def count(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        borders.extend([inputs[0], output])
        forward = output.numel() * layer.weight.numel() // len(layer.weight)
        multiplies.append(forward * (1 + inputs[0].requires_grad + layer.weight.requires_grad))

    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(count)
    for stage in backbone.stages():
        entries += [each for each in (x if isinstance(x, tuple) else [x]) if torch.is_tensor(each)]
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(saved[-1].append, lambda packed: packed):
            x = stage(x)

    state = _sizes([*backbone.parameters(), *backbone.buffers()])
    stages = [{key: size for key, size in _sizes(s).items() if key not in state} for s in saved]
    activations = {key: size for stage in stages for key, size in stage.items()}
    largest_stage = max(sum(stage.values()) for stage in stages)
    return Footprint(
        parameters=sum(parameter.numel() for parameter in backbone.parameters()),
        saved=sum(activations.values()) // _BATCH,
        saved_compiled=sum(activations.get(key, 0) for key in _sizes(borders + entries)) // _BATCH,
        saved_checkpointed=(sum(_sizes(entries).values()) + largest_stage) // _BATCH,
        widest=max(activations.values()) // _BATCH,
        flops=2 * sum(multiplies) // _BATCH,
        winograd_scratch=max(map(_winograd_scratch, backbone.modules())),
    )


def _winograd_scratch(layer: nn.Module) -> int:
    if not (isinstance(layer, nn.Conv2d) and suits_winograd(layer)):
        return 0
    return scratch_values(layer.in_channels, layer.out_channels, layer.stride[0])


def _sizes(tensors: Iterable[Tensor]) -> Sizes:
    owners = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return {id(owner): owner.numel() for owner in owners}
