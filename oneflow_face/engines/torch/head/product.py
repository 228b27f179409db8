"""The head's matrix product."""

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. On a CPU, fp32 would go to MKL, which has half of oneDNN's speed on AMD."""
    if not (_HAS_ONEDNN and left.device.type == "cpu" and left.dtype == torch.float32):
        return left @ right
    return _opaque(left, right) if torch.compiler.is_compiling() else _by_onednn(left, right)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# Inductor knows that operator only with constant weights, so it must not look inside.
_opaque = torch.library.custom_op("oneflow_face::product", _by_onednn, mutates_args=())
_opaque.register_fake(lambda left, right: left.new_empty(len(left), right.shape[1]))
