"""MobileFaceNet (Chen et al., 2018): y1, and the wider mbf and mbf_large.

Every container is called `layers`, because those are arcface_torch's keys.
"""

from collections.abc import Callable

import torch
from torch import nn

from oneflow_face.models import layers
from oneflow_face.models.registry import NETWORKS
from oneflow_face.models.spec import ModelSpec


class Chain(nn.Module):
    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*modules)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def _unit(spec: ModelSpec, conv: nn.Conv2d, *, activated: bool = True) -> Chain:
    after = [layers.activation(spec, conv.out_channels)] if activated else []
    return Chain(conv, layers.norm(spec, conv.out_channels), *after)


class Bottleneck(nn.Module):
    def __init__(self, spec: ModelSpec, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = stride == 1
        self.layers = nn.Sequential(
            _unit(spec, layers.conv(inputs, inner, 1)),
            _unit(spec, layers.conv(inner, inner, 3, stride, groups=inner)),
            _unit(spec, layers.conv(inner, outputs, 1), activated=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x) + x if self.residual else self.layers(x)


def _stack(spec: ModelSpec, channels: int, inner: int, count: int) -> Chain:
    return Chain(*(Bottleneck(spec, channels, inner, channels, 1) for _ in range(count)))


def _features(spec: ModelSpec) -> Chain:
    gdc = spec.fc_type == "GDC"
    # arcface_torch's GDC learns the last scale and has no bias. The other ends do the reverse.
    learn_scale = gdc and spec.network != "y1"
    return Chain(
        _unit(spec, layers.global_depthwise(spec, 512), activated=False)
        if gdc
        else layers.norm(spec, 512),
        layers.dropout(spec),
        layers.embedding_linear(spec, 512, bias=not learn_scale),
        layers.embedding_norm(spec, learn_scale=learn_scale),
    )


class MobileFaceNet(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        narrow = NETWORKS[spec.network].width
        wide = 2 * narrow
        first, second, third, fourth = spec.net_blocks
        self.layers = nn.Sequential(
            _unit(spec, layers.conv(3, narrow, 3, stride=2)),
            _unit(spec, layers.conv(narrow, narrow, 3, groups=64))
            if first == 1
            else _stack(spec, narrow, min(narrow, 128), first),
            Bottleneck(spec, narrow, 128, narrow, 2),
            _stack(spec, narrow, 128, second),
            Bottleneck(spec, narrow, 256, wide, 2),
            _stack(spec, wide, 256, third),
            Bottleneck(spec, wide, 512, wide, 2),
            _stack(spec, wide, 256, fourth),
        )
        self.conv_sep = _unit(spec, layers.conv(wide, 512, 1))
        self.features = _features(spec)
        self.stem_units = 2 if first == 1 else 1

    def stem(self, x: torch.Tensor) -> torch.Tensor:
        for index in range(self.stem_units):
            x = self.layers[index](x)
        return x

    def neck(self, x: torch.Tensor) -> torch.Tensor:
        end = self.features.layers
        return end[1](end[0](self.conv_sep(x)))

    def embedding(self, x: torch.Tensor) -> torch.Tensor:
        end = self.features.layers
        return end[3](end[2](x.flatten(1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.embedding(self.neck(self.layers(x)))

    def stages(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        blocks = [module for module in self.modules() if isinstance(module, Bottleneck)]
        return [self.stem, *blocks, self.neck, self.embedding]
