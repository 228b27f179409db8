"""Newton-Schulz iteration, which brings a matrix's singular values near 1 and keeps its vectors.

From "Muon: an optimizer for hidden layers in neural networks" (Jordan and others, 2024). A matrix X
of n rows and m >= n columns is scaled to norm 1, and then five times

    R = X X^T,    X <- Z X,    where Z = a I + b R + c R^2.

Every Z is a polynomial in the first R, so the iteration can also stay among n x n matrices:

    R <- Z R Z,    Q <- Z Q,    and at the end X <- Q X.

For a 3x3 convolution that is 37% of the arithmetic. It squares the condition number, so it needs
true fp32, which a CPU has and a GPU's TF32 has not.
"""

import math

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS = 5
_LEAST_NORM = 1e-7


def orthogonalise(matrices: Tensor) -> Tensor:
    """Iterate on each of (count, rows, columns)."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT).mT
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(
        _LEAST_NORM
    )
    exact = x.is_cpu and x.dtype == torch.float32
    if exact and _gram_cost(rows, columns) < _direct_cost(rows, columns):
        return _iterate_on_gram(x)
    for _ in range(_STEPS):
        x = _times_z(_polynomial(x @ x.mT), x)
    return x


def cost(rows: int, columns: int, device: torch.device) -> int:
    """Count the multiplications for one matrix."""
    sides = sorted((rows, columns))
    direct = _direct_cost(*sides)
    return min(direct, _gram_cost(*sides)) if device.type == "cpu" else direct


@torch.library.custom_op("oneflow_face::orthogonal_updates", mutates_args=())
def orthogonal_updates(
    flat: Tensor, starts: list[int], rows: list[int], columns: list[int]
) -> Tensor:
    """Orthogonalise these matrices of a flat tensor, and give every other value as 0.

    Matrices of one shape are one batch. A tall one is scaled so that its rows have a norm of about
    1, as a wide one's have. This is an operator so that Inductor does not spend seconds on each
    shape, only to leave the products to BLAS.
    """
    batches: dict[tuple[int, int], list[slice]] = {}
    for start, height, width in zip(starts, rows, columns, strict=True):
        batches.setdefault((height, width), []).append(slice(start, start + height * width))
    updates = torch.zeros_like(flat)
    for (height, width), spans in batches.items():
        batch = orthogonalise(torch.stack([flat[span].view(height, width) for span in spans]))
        if height > width:
            batch = batch.contiguous().mul_(math.sqrt(height / width))
        places = [updates[span].view(height, width) for span in spans]
        torch._foreach_copy_(places, batch.unbind())
    return updates


@orthogonal_updates.register_fake
def _(flat: Tensor, starts: list[int], rows: list[int], columns: list[int]) -> Tensor:
    return torch.empty_like(flat)


def _iterate_on_gram(x: Tensor) -> Tensor:
    gram = x @ x.mT
    polynomial = _polynomial(gram)
    product = polynomial + _A * torch.eye(x.shape[1])
    for _ in range(_STEPS - 1):
        gram = _times_z(polynomial, _times_z(polynomial, gram).mT)
        polynomial = _polynomial(gram)
        product = _times_z(polynomial, product)
    return product @ x


def _polynomial(gram: Tensor) -> Tensor:
    """Return b R + c R^2, which is Z without its a I."""
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _times_z(polynomial: Tensor, x: Tensor) -> Tensor:
    return torch.baddbmm(x, polynomial, x, beta=_A)


def _direct_cost(n: int, m: int) -> int:
    return _STEPS * (2 * n * n * m + n**3)


def _gram_cost(n: int, m: int) -> int:
    return 2 * n * n * m + (4 * _STEPS - 3) * n**3
