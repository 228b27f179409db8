"""Forward, backward and the exchange of gradients: eagerly, or as one `nn.Graph`."""

from dataclasses import dataclass
from typing import Any

import oneflow as flow
from oneflow import nn

from oneflow_face.config.settings import Settings
from oneflow_face.engines.oneflow.backbone import Backbone, scale_images
from oneflow_face.engines.oneflow.layout import BROADCAST
from oneflow_face.engines.oneflow.loss import sample_losses
from oneflow_face.models.spec import ModelSpec


@dataclass(frozen=True)
class Phase:
    """What a graph holds fixed and a run changes, each at most once."""

    frozen: bool
    warming_margin: bool


class Gradients(nn.Module):
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        backbone: Backbone,
        window: nn.Parameter,
        phase: Phase,
    ) -> None:
        super().__init__()
        self.settings, self.spec, self.phase = settings, spec, phase
        self.backbone, self.centres = backbone.module, window
        # A graph wraps parameters, but leaves their gradients on the originals.
        self.leaves = (window, {} if phase.frozen else backbone.trained)

    def forward(
        self,
        images: flow.Tensor,
        weights: flow.Tensor,
        labels: flow.Tensor,
        mask: flow.Tensor,
        numbers: flow.Tensor,
    ) -> dict[str, Any]:
        """`numbers` holds the loss scale and the share of the margins."""
        scale, share = numbers[:1], numbers[1:] if self.phase.warming_margin else None
        with flow.set_grad_enabled(not self.phase.frozen):
            embeddings = self.backbone(scale_images(images, self.spec))
        losses = sample_losses(embeddings, self.centres, labels, mask, share, self.settings)
        loss = _whole((losses * weights).sum()) / _whole(weights.sum()).clamp(min=1)
        (loss * scale).sum().backward()
        with flow.no_grad():
            return self.collect(loss.detach(), scale)

    def collect(self, loss: flow.Tensor, scale: flow.Tensor) -> dict[str, Any]:
        window, trained = self.leaves
        head = _take_gradient(window)
        backbone = {key: _take_gradient(parameter) for key, parameter in trained.items()}
        head_factor = backbone_factor = 1 / scale
        witness = loss + _whole(head.sum())  # Not finite if any of its terms is not.
        if backbone:
            squares = flow.stack([gradient.square().sum() for gradient in backbone.values()])
            norm = squares.sum().sqrt()
            witness = witness + norm
            if self.settings.clip_grad_norm is not None:
                clip = self.settings.clip_grad_norm / (norm / scale + 1e-6)
                backbone_factor = clip.clamp(max=1) / scale
        return {
            "loss": loss,
            "skip": _whole(1 - flow.isfinite(witness).long().reshape(1)),
            "head": head,
            "head_factor": _whole(head_factor),
            "backbone": backbone,
            "backbone_factor": _whole(backbone_factor),
        }


class GradientGraph(nn.Graph):
    def __init__(self, gradients: Gradients, settings: Settings, half: bool) -> None:
        super().__init__()
        self.gradients = gradients
        self.config._train(True)  # What add_optimizer does besides: it allows a backward pass.
        self.config.enable_amp(half)
        self.config.enable_cudnn_conv_heuristic_search_algo(
            settings.cudnn_conv_heuristic_search_algo
        )
        if settings.enable_fuse_model_update_ops is not None:
            self.config.allow_fuse_model_update_ops(settings.enable_fuse_model_update_ops)
        if settings.enable_fuse_add_to_output is not None:
            self.config.allow_fuse_add_to_output(settings.enable_fuse_add_to_output)

    def build(self, *inputs: flow.Tensor) -> dict[str, Any]:
        return self.gradients(*inputs)


def _take_gradient(parameter: nn.Parameter) -> flow.Tensor:
    """Placed like its parameter, which for a broadcast one is an all-reduce."""
    gradient, parameter.grad = parameter.grad, None
    return gradient.to_global(sbp=parameter.sbp)


def _whole(tensor: flow.Tensor) -> flow.Tensor:
    return tensor.to_global(sbp=BROADCAST)
