"""The head's matrix product."""

import torch
from torch import Tensor

# PyTorch's fp32 products go to MKL. On AMD's CPUs that does not use AVX-512, and has half of
# oneDNN's speed. With only AVX2, MKL is the faster one.
_PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() != "AVX2"
)


def product(left: Tensor, right: Tensor, transposed: bool = False) -> Tensor:
    """Return `left @ right`, or `left @ right.T` without the copy that Inductor would make."""
    if not (_PREFERS_ONEDNN and left.device.type == "cpu" and left.dtype == torch.float32):
        return left @ (right.T if transposed else right)
    return (_opaque if torch.compiler.is_compiling() else _by_onednn)(left, right, transposed)


def _by_onednn(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    weights = right if transposed else right.T
    return torch.ops.mkldnn._linear_pointwise(left, weights, None, "none", [], "")


# Inductor knows that operator only with constant weights, so it must not look inside. Without
# the tag, it would write an operand once for each product that takes it.
_opaque = torch.library.custom_op(
    "oneflow_face::product", _by_onednn, mutates_args=(), tags=[torch.Tag.flexible_layout]
)
_opaque.register_fake(
    lambda left, right, transposed: left.new_empty(len(left), right.shape[not transposed])
)
