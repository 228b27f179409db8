"""The same convolutions, in forms that oneDNN has fast kernels for.

For three shapes that MobileFaceNets use it falls back to plain loops, which then take more time
than all the rest of the network. Weights keep their shapes, and results differ only by rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_VECTOR = 16
"""oneDNN's grouped kernels want a whole vector of channels in each group."""


class _WidenedGroups(nn.Conv2d):
    """Narrow groups, merged into wide ones whose weights are zero off the diagonal."""

    def forward(self, input: Tensor) -> Tensor:
        width = self.in_channels // self.groups
        merged = _VECTOR // width
        group = torch.arange(self.out_channels, device=input.device) // width % merged
        diagonal = group[:, None] == torch.arange(merged, device=input.device)
        weight = (self.weight[:, None] * diagonal[:, :, None, None, None]).flatten(1, 2)
        groups = self.groups // merged
        return functional.conv2d(input, weight, self.bias, self.stride, self.padding, 1, groups)


class _Strided(nn.Conv2d):
    """A strided depthwise convolution, whose input gradient has no half-precision kernel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32 or not torch.is_grad_enabled():
            return super().forward(input)
        weight = self.weight.to(input.dtype)
        return _InputGradientInFloat32.apply(input, weight, self.stride, self.padding)


class _InputGradientInFloat32(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = stride, padding
        return functional.conv2d(x, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, weight), (stride, padding) = context.saved_tensors, context.geometry
        groups = len(weight)
        # The rows and columns at the far edge that no step of the filter starts from.
        spare = [
            (x.shape[2 + k] + 2 * padding[k] - weight.shape[2 + k]) % stride[k] for k in (0, 1)
        ]
        with torch.autocast("cpu", enabled=False):
            of_input = functional.conv_transpose2d(
                gradient.float(), weight.float(), None, stride, padding, spare, groups
            )
        _, of_weight, _ = torch.ops.aten.convolution_backward(
            *(gradient, x, weight, None, stride, padding, [1, 1], False, [0, 0], groups),
            [False, True, False],
        )
        return of_input.to(x.dtype), of_weight, None, None


class _WeightedSum(nn.Conv2d):
    """A depthwise filter that is as large as its input."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.weight.shape[2:]:
            return super().forward(input)
        return (input * self.weight[:, 0]).sum((2, 3), keepdim=True).to(input.dtype)


def speed_up(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if type(module) is nn.Conv2d and (faster := _faster_form(module)):
            module.__class__ = faster


def _faster_form(conv: nn.Conv2d) -> type[nn.Conv2d] | None:
    plain = conv.dilation == (1, 1) and conv.padding_mode == "zeros" and conv.bias is None
    plain = plain and not isinstance(conv.padding, str)
    if not plain or conv.groups == 1 or conv.in_channels != conv.out_channels:
        return None
    width = conv.in_channels // conv.groups
    if width > 1:
        fits = width < _VECTOR and _VECTOR % width == 0 and conv.in_channels % _VECTOR == 0
        return _WidenedGroups if fits else None
    if conv.stride != (1, 1):
        return _Strided
    return _WeightedSum if conv.padding == (0, 0) else None
