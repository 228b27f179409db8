"""A narrow ResNet for small images, which trains in minutes on a CPU.

Each stage halves the side with a strided convolution, and then adds residual blocks of one
convolution each. No convolution runs at the image's full size.
"""

from collections.abc import Callable

import torch
from torch import nn

from oneflow_face.models import layers
from oneflow_face.models.registry import network_named
from oneflow_face.models.spec import ModelSpec


class Block(nn.Module):
    """A convolution, a BatchNorm and an activation. At stride 1, the input is added to them."""

    def __init__(self, spec: ModelSpec, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv = layers.conv(inputs, outputs, 3, stride)
        self.bn = layers.norm(spec, outputs)
        self.activation = layers.activation(spec, outputs)
        self.residual = stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.activation(self.bn(self.conv(x)))
        return x + y if self.residual else y


class SlimResNet(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        blocks, channels, side = [], 3, spec.image_size
        for stage, count in enumerate(spec.net_blocks):
            width = network_named(spec.network).width << stage
            blocks.append(Block(spec, channels, width, 2))
            blocks += [Block(spec, width, width, 1) for _ in range(count)]
            channels, side = width, -(-side // 2)
        self.blocks = nn.Sequential(*blocks)
        self.bn = layers.norm(spec, channels)
        self.dropout = layers.dropout(spec)
        self.fc = nn.Linear(channels * side**2, spec.embedding_size, bias=False)
        self.features = layers.embedding_norm(spec)

    def neck(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.bn(x))

    def embedding(self, x: torch.Tensor) -> torch.Tensor:
        return self.features(self.fc(x.flatten(1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.embedding(self.neck(self.blocks(x)))

    def stages(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        return [*self.blocks, self.neck, self.embedding]
