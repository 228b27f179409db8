"""The forward pass, the backward pass and the gradients' all-reduce, eager or as an `nn.Graph`."""

from dataclasses import dataclass
from typing import Any

import oneflow as flow
from oneflow import nn

from oneflow_face.config.settings import EngineSettings, Settings
from oneflow_face.engines.oneflow.backbone import Backbone, scale_images
from oneflow_face.engines.oneflow.layout import BROADCAST
from oneflow_face.engines.oneflow.loss import sample_losses
from oneflow_face.models.spec import ModelSpec


@dataclass(frozen=True)
class Phase:
    """These are constants of a graph, so the step is compiled again when either changes."""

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
        losses, correct = sample_losses(
            embeddings, self.centres, labels, mask, share, self.settings
        )
        total_weight = _replicated(weights.sum()).clamp(min=1)
        loss = _replicated((losses * weights).sum()) / total_weight
        (loss * scale).sum().backward()
        with flow.no_grad():
            accuracy = _replicated((correct * weights).sum()) / total_weight
            return self.collect(loss.detach(), accuracy, scale)

    def collect(
        self, loss: flow.Tensor, accuracy: flow.Tensor, scale: flow.Tensor
    ) -> dict[str, Any]:
        window, trained = self.leaves
        head = _take_gradient(window)
        backbone = {key: _take_gradient(parameter) for key, parameter in trained.items()}
        head_factor = backbone_factor = 1 / scale
        total = loss + _replicated(head.sum())  # It is finite only if all its terms are.
        norm = flow.zeros_like(loss)
        if backbone:
            squares = flow.stack([gradient.square().sum() for gradient in backbone.values()])
            norm = squares.sum().sqrt()
            total = total + norm
            if self.settings.clip_grad_norm is not None:
                clip = self.settings.clip_grad_norm / (norm / scale + 1e-6)
                backbone_factor = clip.clamp(max=1) / scale
        return {
            "loss": loss,
            "grad_norm": _replicated(norm / scale),
            "accuracy": accuracy,
            "skip": _replicated(1 - flow.isfinite(total).long().reshape(1)),
            "head": head,
            "head_factor": _replicated(head_factor),
            "backbone": backbone,
            "backbone_factor": _replicated(backbone_factor),
        }


class GradientGraph(nn.Graph):
    def __init__(self, gradients: Gradients, settings: EngineSettings, half: bool) -> None:
        super().__init__()
        self.gradients = gradients
        self.config._train(True)  # This allows a backward pass without add_optimizer.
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
    """Take the gradient, in its parameter's layout. For the backbone, that is the all-reduce."""
    gradient, parameter.grad = parameter.grad, None
    return gradient.to_global(sbp=parameter.sbp)


def _replicated(tensor: flow.Tensor) -> flow.Tensor:
    return tensor.to_global(sbp=BROADCAST)
