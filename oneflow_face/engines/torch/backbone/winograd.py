"""Winograd convolutions for fp32 on a CPU, as PyTorch operators. `winograd.cpp` has the maths.

At stride 1 they take a quarter of the multiplications of a plain 3x3 convolution. The kernels are
compiled for the CPU's vectors at first use, in a few seconds, and are kept in the user's cache.
"""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from oneflow_face.engines.winograd_shapes import chunk_tiles, scratch_values
from oneflow_face.errors import first_line
from oneflow_face.system.atomic import replacing
from oneflow_face.system.cache import cache_folder

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fopenmp -shared -fPIC -fvisibility=hidden"
_VECTOR_FLAGS = {
    "AVX2": "-DLANES=8 -mavx2 -mfma",
    "AVX512": "-DLANES=16 -mavx512f -mfma",
}
_TOLERANCE = 2e-5


@cache
def is_available() -> bool:
    """Whether the kernels compile for this CPU, and agree there with a float64 convolution."""
    if torch.backends.cpu.get_cpu_capability() not in _VECTOR_FLAGS:
        return False
    try:
        if (distance := _distance_from_float64()) < _TOLERANCE:
            return True
        problem = f"they are off by {distance:.2g}"
    except OSError as error:
        problem = first_line(error)
    log.warning(
        "Winograd convolutions cannot be used here (%s), so ResNets run at about half the speed. "
        "They need g++, or another compiler in CXX, and a cache folder that can be written.",
        problem,
    )
    return False


def _distance_from_float64() -> float:
    """Return the largest relative distance, at a size with several chunks and every tile."""
    generator, distances = torch.Generator().manual_seed(0), []
    x = torch.randn(5, 32, 22, 25, generator=generator)
    weight = torch.randn(64, 32, 3, 3, generator=generator)
    for stride in (1, 2):
        y = _forward(x, weight, stride)
        found = y, _input_gradient(y, x, weight, stride), _weight_gradient(y, x, weight, stride)
        exact = (
            functional.conv2d(x.double(), weight.double(), stride=stride, padding=1),
            conv2d_input(x.shape, weight.double(), y.double(), stride, padding=1),
            conv2d_weight(x.double(), weight.shape, y.double(), stride, padding=1),
        )
        distances += [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return float(torch.stack(distances).max())


@cache
def _kernels() -> ctypes.CDLL:
    vectors = _VECTOR_FLAGS[torch.backends.cpu.get_cpu_capability()]
    command = [os.environ.get("CXX", "g++"), *_FLAGS.split(), *vectors.split()]
    # Nodes that share a home may differ in their CPU and in their C library.
    build = repr([command, platform.libc_ver(), _SOURCE.read_bytes()])
    library = cache_folder("kernels") / f"{hashlib.sha256(build.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with replacing(library) as temporary:
            compiler = subprocess.run([*command, _SOURCE, "-o", temporary], capture_output=True)
            if compiler.returncode:
                raise OSError(f"{command[0]} failed: {compiler.stderr.decode(errors='replace')}")
    return ctypes.CDLL(str(library))


class _Array(ctypes.Structure):
    """`Images` or `Filters` of the C++ side: an address with four sizes, or with four steps."""

    _fields_ = (("data", ctypes.c_void_p), ("numbers", ctypes.c_long * 4))


class _Workspace(ctypes.Structure):
    _fields_ = (("scratch", ctypes.c_void_p), ("tiles", ctypes.c_long), ("threads", ctypes.c_long))


def _call(kernel: Any, x: Tensor, weight: Tensor, y: Tensor, stride: int) -> None:
    """Each kernel reads two of the tensors and fills the third, which must be channels-last."""
    x, y = (each.permute(0, 2, 3, 1).contiguous() for each in (x, y))
    scratch = x.new_empty(scratch_values(inputs=x.shape[3], outputs=y.shape[3], stride=stride))
    kernel(
        _Array(x.data_ptr(), tuple(x.shape)),
        _Array(weight.data_ptr(), weight.stride()),
        _Array(y.data_ptr(), tuple(y.shape)),
        stride,
        _Workspace(scratch.data_ptr(), chunk_tiles(stride), torch.get_num_threads()),
    )


def _new_output(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    height, width = ((side + stride - 1) // stride for side in x.shape[2:])
    shape = x.shape[0], weight.shape[0], height, width
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _new_input_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _new_weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return torch.empty_like(weight, memory_format=torch.channels_last)


def _forward(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    output = _new_output(x, weight, stride)
    _call(_kernels().forward, x, weight, output, stride)
    return output


def _input_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    result = _new_input_gradient(gradient, x, weight, stride)
    _call(_kernels().input_gradient, result, weight, gradient, stride)
    return result


def _weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    if min(x.shape[2:]) < 3:
        raise ValueError("the kernel for the filters' gradient needs at least 3x3 pixels")
    result = _new_weight_gradient(gradient, x, weight, stride)
    _call(_kernels().filter_gradient, x, result, gradient, stride)
    return result


def _operator(name: str, kernel: Callable[..., Tensor], new_result: Callable[..., Tensor]) -> Any:
    """Register a kernel, so that torch.compile calls it as it is."""
    qualified = f"oneflow_face::{name}"
    torch.library.define(qualified, torch.library.infer_schema(kernel, mutates_args=()))
    torch.library.impl(qualified, "cpu", kernel)
    torch.library.register_fake(qualified, new_result)
    return getattr(torch.ops.oneflow_face, name).default


convolve = _operator("winograd", _forward, _new_output)
"""`conv2d(x, weight, stride, padding=1)` in float32, for shapes that `winograd_shapes` allows."""
_of_input = _operator("winograd_input_gradient", _input_gradient, _new_input_gradient)
_of_weight = _operator("winograd_weight_gradient", _weight_gradient, _new_weight_gradient)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    x, weight, ctx.stride = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    of_weight = _of_weight(gradient, x, weight, ctx.stride) if ctx.needs_input_grad[1] else None
    of_input = _of_input(gradient, x, weight, ctx.stride) if ctx.needs_input_grad[0] else None
    return of_input, of_weight, None


torch.library.register_autograd(convolve, _backward, setup_context=_save)
