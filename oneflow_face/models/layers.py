"""Layers that the families share."""

from torch import nn

from oneflow_face.models.spec import ModelSpec


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Build a convolution that is padded so that only its stride changes the size."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def global_depthwise(spec: ModelSpec, channels: int) -> nn.Conv2d:
    """Build a depthwise convolution whose filters cover the whole last feature map."""
    return nn.Conv2d(channels, channels, last_side(spec), groups=channels, bias=False)


def norm(spec: ModelSpec, channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=spec.bn_eps)


def activation(spec: ModelSpec, channels: int) -> nn.Module:
    return nn.PReLU(channels) if spec.activation == "prelu" else nn.ReLU()


def dropout(spec: ModelSpec) -> nn.Module:
    return nn.Dropout(spec.dropout) if spec.dropout else nn.Identity()


def embedding_linear(spec: ModelSpec, channels: int, *, bias: bool = True) -> nn.Linear:
    positions = 1 if spec.fc_type == "GDC" else last_side(spec) ** 2
    return nn.Linear(channels * positions, spec.embedding_size, bias=bias)


def embedding_norm(spec: ModelSpec, *, learn_scale: bool = False) -> nn.BatchNorm1d:
    layer = nn.BatchNorm1d(spec.embedding_size, eps=spec.embedding_bn_eps)
    layer.weight.requires_grad = learn_scale
    return layer


def last_side(spec: ModelSpec) -> int:
    """Return the side of the last feature map, after four halvings that each round up."""
    return -(-spec.image_size // 16)
