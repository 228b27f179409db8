"""Inception-v3 (Szegedy et al., 2016), with an embedding in place of its classifiers.

The sides in the comments are for an input of 299 pixels.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from oneflow_face.models import layers
from oneflow_face.models.spec import ModelSpec

Unit = Callable[..., nn.Module]

_ROW, _COLUMN = (1, 7), (7, 1)


class Branches(nn.ModuleList):
    """Runs its modules side by side, and joins their channels."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def _unit(
    spec: ModelSpec,
    inputs: int,
    outputs: int,
    kernel: int | tuple[int, int] = 1,
    *,
    stride: int = 1,
    padded: bool = True,
) -> nn.Module:
    rows, columns = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (rows // 2, columns // 2) if padded and stride == 1 else 0
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=layers.norm(spec, outputs), relu=nn.ReLU()))


def _stem(unit: Unit) -> nn.Module:
    return nn.Sequential(
        unit(3, 32, 3, stride=2),  # 149
        unit(32, 32, 3, padded=False),  # 147
        unit(32, 64, 3),
        nn.MaxPool2d(3, 2),  # 73
        unit(64, 80),
        unit(80, 192, 3, padded=False),  # 71
        nn.MaxPool2d(3, 2),  # 35
    )


def _averaged(unit: Unit, inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(3, 1, 1), unit(inputs, outputs))


def _square_block(unit: Unit, inputs: int, pooled: int) -> Branches:
    return Branches(
        unit(inputs, 64),
        nn.Sequential(unit(inputs, 48), unit(48, 64, 5)),
        nn.Sequential(unit(inputs, 64), unit(64, 96, 3), unit(96, 96, 3)),
        _averaged(unit, inputs, pooled),
    )


def _first_reduction(unit: Unit) -> Branches:
    return Branches(
        unit(288, 384, 3, stride=2),
        nn.Sequential(unit(288, 64), unit(64, 96, 3), unit(96, 96, 3, stride=2)),
        nn.MaxPool2d(3, 2),
    )


def _factorised_block(unit: Unit, inner: int) -> Branches:
    def chain(*kernels: tuple[int, int]) -> nn.Module:
        middle = (unit(inner, inner, kernel) for kernel in kernels[:-1])
        return nn.Sequential(unit(768, inner), *middle, unit(inner, 192, kernels[-1]))

    return Branches(
        unit(768, 192),
        chain(_ROW, _COLUMN),
        chain(_COLUMN, _ROW, _COLUMN, _ROW),
        _averaged(unit, 768, 192),
    )


def _second_reduction(unit: Unit) -> Branches:
    return Branches(
        nn.Sequential(unit(768, 192), unit(192, 320, 3, stride=2)),
        nn.Sequential(
            unit(768, 192),
            unit(192, 192, _ROW),
            unit(192, 192, _COLUMN),
            unit(192, 192, 3, stride=2),
        ),
        nn.MaxPool2d(3, 2),
    )


def _forked_block(unit: Unit, inputs: int) -> Branches:
    def fork() -> Branches:
        return Branches(unit(384, 384, (1, 3)), unit(384, 384, (3, 1)))

    return Branches(
        unit(inputs, 320),
        nn.Sequential(unit(inputs, 384), fork()),
        nn.Sequential(unit(inputs, 448), unit(448, 384, 3), fork()),
        _averaged(unit, inputs, 192),
    )


class InceptionV3(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        unit = partial(_unit, spec)
        self.stem = _stem(unit)
        self.blocks = nn.Sequential(
            _square_block(unit, 192, 32),
            _square_block(unit, 256, 64),
            _square_block(unit, 288, 64),
            _first_reduction(unit),  # 17
            *(_factorised_block(unit, inner) for inner in (128, 160, 160, 192)),
            _second_reduction(unit),  # 8
            _forked_block(unit, 1280),
            _forked_block(unit, 2048),
        )
        self.dropout = layers.dropout(spec)
        self.fc = nn.Linear(2048, spec.embedding_size, bias=False)
        self.features = layers.embedding_norm(spec, learn_scale=True)

    def neck(self, x: Tensor) -> Tensor:
        return self.dropout(x.mean((2, 3)))

    def embedding(self, x: Tensor) -> Tensor:
        return self.features(self.fc(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.embedding(self.neck(self.blocks(self.stem(x))))

    def stages(self) -> list[Callable[[Tensor], Tensor]]:
        return [self.stem, *self.blocks, self.neck, self.embedding]
