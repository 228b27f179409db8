"""A backbone placed on a device: channels-last, mixed precision, and compiled block by block.

Compiling by blocks lets equal blocks share their code, and gradients leave between blocks.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oneflow_face.engines.interface import Arrays
from oneflow_face.engines.torch.arrays import to_array, to_tensor
from oneflow_face.engines.torch.backbone.cpu_convolutions import speed_up
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, check_weights

Stage = Callable[[Any], Any]

# Compiled code then draws the dropout that eager code does, so the two can be compared.
_EAGER_RANDOMNESS = {"fallback_random": True}


def _from_bytes(stage: Stage, std: float, images: Tensor) -> Any:
    # NHWC bytes, seen as NCHW, are channels-last already.
    return stage(images.permute(0, 3, 1, 2).float().sub_(INPUT_MEAN).div_(std))


def _in_fp32(stage: Stage, x: Tensor) -> Tensor:
    return stage(x.float())


def _apply(stage: Stage, x: Any) -> Any:
    return stage(x)


class Backbone:
    def __init__(
        self,
        spec: ModelSpec,
        hardware: Hardware,
        *,
        freeze_bn: bool = False,
        checkpointing: bool = False,
    ) -> None:
        self.spec = spec
        self._hardware, self._freeze_bn = hardware, freeze_bn
        self.module = build_backbone(spec).to(hardware.device, memory_format=torch.channels_last)
        if hardware.device.type == "cpu":
            speed_up(self.module, hardware.dtype)
        first, *middle, last = self.module.stages()
        stages = [partial(_from_bytes, first, spec.input_std), *middle, partial(_in_fp32, last)]
        self._stages: list[Stage] = stages
        self._compiled = [hardware.compile("backbone", s, **_EAGER_RANDOMNESS) for s in stages]
        if checkpointing:
            self._compiled = [partial(checkpoint, s, use_reentrant=False) for s in self._compiled]
        self._training: bool | None = None

    def train_forward(self, images: Tensor, apply: Callable[..., Any] = _apply) -> Tensor:
        """`images` are uint8 (n, size, size, 3). Each stage runs as `apply(stage, its input)`."""
        self._set_training(True)
        return self._run(self._compiled, images, apply)

    @torch.no_grad()
    def eval_forward(self, images: Tensor, apply: Callable[..., Any] = _apply) -> Tensor:
        """Embed in eval mode with the compiled stages, which suit batches of one size."""
        self._set_training(False)
        return self._run(self._compiled, images, apply)

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Embed in eval mode. The stages run eagerly, as batches come in any size."""
        self._set_training(False)
        return self._run(self._stages, images, _apply)

    @torch.no_grad()
    def measure_statistics(self, batches: Iterable[Tensor]) -> None:
        """Replace BatchNorm's statistics by their mean over the batches, with dropout off."""
        self._set_training(False)
        momenta = {
            module: module.momentum
            for module in self.module.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
        }
        for count, images in enumerate(batches, 1):
            for norm in momenta:
                norm.training, norm.momentum = True, 1 / count
            self._run(self._stages, images, _apply)
        for norm, momentum in momenta.items():
            norm.training, norm.momentum = False, momentum

    def weights(self) -> Arrays:
        return {name: to_array(tensor) for name, tensor in self.module.state_dict().items()}

    def load_weights(self, weights: Arrays) -> None:
        state = self.module.state_dict()
        check_weights({name: tuple(tensor.shape) for name, tensor in state.items()}, weights)
        for name, tensor in state.items():
            tensor.copy_(to_tensor(weights[name]))

    def _run(self, stages: list[Stage], x: Any, apply: Callable[..., Any]) -> Tensor:
        with self._hardware.autocast():
            for stage in stages[:-1]:
                x = apply(stage, x)
        return apply(stages[-1], x)

    def _set_training(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            for module in self.module.modules():
                frozen = self._freeze_bn and isinstance(module, nn.modules.batchnorm._BatchNorm)
                module.training = training and not frozen
