"""The same convolutions, in forms that a CPU runs faster.

A ResNet's 3x3 convolutions take Winograd's path in fp32. For three shapes that MobileFaceNets use,
oneDNN falls back to plain loops, so those are rewritten as shapes that it has kernels for. Weights
keep their form, and results differ only by rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oneflow_face.engines.torch.backbone import winograd
from oneflow_face.engines.winograd_shapes import has_winograd_kernel, winograd_is_faster

_VECTOR = 16
"""oneDNN's grouped kernels want a whole vector of channels in each group."""


class _Winograd(nn.Conv2d):
    """A dense 3x3 convolution at stride 1 or 2."""

    def forward(self, input: Tensor) -> Tensor:
        if not takes_winograd_path(self, input):
            return super().forward(input)
        output = winograd.convolve(input, self.weight, self.stride[0])
        return output if self.bias is None else output + self.bias[:, None, None]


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
            gradient,
            x,
            weight,
            bias_sizes=None,
            stride=stride,
            padding=padding,
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=groups,
            output_mask=[False, True, False],
        )
        return of_input.to(x.dtype), of_weight, None, None


class _WeightedSum(nn.Conv2d):
    """A depthwise filter that is as large as its input."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.weight.shape[2:]:
            return super().forward(input)
        return (input * self.weight[:, 0]).sum((2, 3), keepdim=True).to(input.dtype)


def speed_up(backbone: nn.Module, dtype: torch.dtype) -> None:
    """Change the backbone's convolutions in place. `dtype` is that of its activations."""
    for module in backbone.modules():
        if type(module) is not nn.Conv2d:
            continue
        if dtype == torch.float32 and suits_winograd(module) and winograd.is_available():
            module.__class__ = _Winograd
        elif faster := _faster_form(module):
            module.__class__ = faster


def suits_winograd(conv: nn.Conv2d) -> bool:
    dense = conv.groups == 1 and conv.kernel_size == (3, 3) and conv.dilation == (1, 1)
    padded = conv.padding in [(1, 1), "same"] and conv.padding_mode == "zeros"
    known = has_winograd_kernel(conv.in_channels, conv.out_channels, conv.stride[0])
    return dense and padded and known and conv.stride[0] == conv.stride[1]


def takes_winograd_path(conv: nn.Conv2d, input: Tensor) -> bool:
    """Whether this input of a convolution that `suits_winograd` is worth it, and safe to pass."""
    if input.dim() != 4 or conv.weight.shape[1:] != (input.shape[1], 3, 3):
        return False
    if torch.is_autocast_enabled("cpu") or not input.dtype == conv.weight.dtype == torch.float32:
        return False
    images, _, height, width = input.shape
    channels = max(conv.in_channels, conv.out_channels)
    return winograd_is_faster(images, height, width, channels, conv.stride[0])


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
