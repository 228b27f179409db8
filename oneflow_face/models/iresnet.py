"""The ResNet of ArcFace (Deng et al., 2019). Attribute names are arcface_torch's keys."""

from collections.abc import Callable

import torch
from torch import nn

from oneflow_face.models import layers
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = layers.norm(spec, inputs)
        self.conv1 = layers.conv(inputs, outputs, 3)
        self.bn2 = layers.norm(spec, outputs)
        self.prelu = layers.activation(spec, outputs)
        self.conv2 = layers.conv(outputs, outputs, 3, stride)
        self.bn3 = layers.norm(spec, outputs)
        self.downsample = (
            nn.Sequential(layers.conv(inputs, outputs, 1, stride), layers.norm(spec, outputs))
            if stride > 1
            else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(inner)) + self.downsample(x)


def _halving(spec: ModelSpec, inputs: int, outputs: int, count: int) -> nn.Sequential:
    rest = (Block(spec, outputs, outputs, 1) for _ in range(count - 1))
    return nn.Sequential(Block(spec, inputs, outputs, 2), *rest)


class IResNet(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        # No weight can absorb another mean, as the padding would move with it.
        self.shift = (INPUT_MEAN - spec.input_mean) / spec.input_std
        self.conv1 = layers.conv(3, 64, 3)
        self.bn1 = layers.norm(spec, 64)
        self.prelu = layers.activation(spec, 64)
        self.layer1 = _halving(spec, 64, 64, spec.net_blocks[0])
        self.layer2 = _halving(spec, 64, 128, spec.net_blocks[1])
        self.layer3 = _halving(spec, 128, 256, spec.net_blocks[2])
        self.layer4 = _halving(spec, 256, 512, spec.net_blocks[3])
        self.gdc = layers.global_depthwise(spec, 512) if spec.fc_type == "GDC" else nn.Identity()
        self.bn2 = layers.norm(spec, 512)
        self.dropout = layers.dropout(spec)
        self.fc = layers.embedding_linear(spec, 512)
        self.features = layers.embedding_norm(spec)

    def stem(self, x: torch.Tensor) -> torch.Tensor:
        return self.prelu(self.bn1(self.conv1(x + self.shift if self.shift else x)))

    def neck(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.bn2(self.gdc(x)))

    def embedding(self, x: torch.Tensor) -> torch.Tensor:
        return self.features(self.fc(x.flatten(1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.stem(x)))))
        return self.embedding(self.neck(x))

    def stages(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        blocks = [*self.layer1, *self.layer2, *self.layer3, *self.layer4]
        return [self.stem, *blocks, self.neck, self.embedding]
