"""The device, its precision and its compiler: what differs between a CPU and a GPU."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from oneflow_face.config.settings import Settings
from oneflow_face.engines.graph_mode import PARTS, Part, left_eager
from oneflow_face.engines.torch.builds import check_build
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Blocks of a backbone share their code, and each shape of block counts as a recompilation.
_MOST_SHAPES = 256
IN_PLACE = {"triton.autotune_pointwise": False, "dynamic_scale_rblock": False}
"""Options for code that changes large tensors, which Inductor would copy whole to tune a kernel."""


@dataclass
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32
    """The precision of activations and matrix products. Weights and sums stay in float32."""
    graph: bool = False
    eager: frozenset[Part] = frozenset()
    """The parts that are not compiled even in graph mode. The self-check may add to them."""
    _copies: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.device.type == "cuda":
            self._copies = torch.cuda.Stream(self.device)

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if cuda else self.device.type.upper()
        precision = next(key for key, dtype in DTYPES.items() if dtype == self.dtype)
        mode = "graph mode" + "".join(f", eager {part}" for part in sorted(self.eager))
        return f"{name}, {precision}, {mode if self.compiles else 'eager'}"

    @property
    def compiles(self) -> bool:
        return self.graph and self.eager != PARTS

    @property
    def has_graphs(self) -> bool:
        return self.device.type == "cuda"

    def compile(self, part: Part, function: Function, **options: Any) -> Function:
        """Compile a function of `part` with Inductor's `options`, unless that part is eager."""
        if not self.graph:
            return function
        torch._dynamo.config.recompile_limit = _MOST_SHAPES
        compiled = torch.compile(function, dynamic=False, options=options)

        def region(*arguments: Any, **keywords: Any) -> Any:
            return (function if part in self.eager else compiled)(*arguments, **keywords)

        return region  # type: ignore[return-value]

    def autocast(self) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        mixed = self.dtype != torch.float32
        return torch.autocast(kind, self.dtype if mixed else None, enabled=mixed)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.send(torch.from_numpy(array))

    def staging(self, size: int) -> Tensor:
        """Allocate bytes on the host. For a GPU they are pinned, so `send` need not copy them."""
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._copies is not None)

    def send(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device. On a GPU the copy overlaps the work that is queued."""
        if self._copies is None:
            return tensor.to(self.device)
        with torch.cuda.stream(self._copies):
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copies)
        tensor.record_stream(compute)
        return tensor

    def seed(self, seed: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def forget_peak_memory(self) -> None:
        """Give a GPU's cached blocks back, so that its peak is that of the work from now on."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)


def choose_device(wanted: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    # Freed blocks can then be joined, which a head that nearly fills the device needs.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    check_build(wanted, max(local_size, local_rank + 1))
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted != "cuda" and not gpus:
        return torch.device("cpu")
    if gpus < max(local_size, local_rank + 1):
        raise UserError(
            f"{local_size} rank(s) on this node need a GPU each, and torch sees {gpus}. "
            "Lower device_num_per_node, check CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def generation(device: torch.device) -> int | None:
    """Return a GPU's major compute capability, or None for a CPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # oneDNN also accepts bf16 on CPUs that only emulate it, where it is slower than fp32.
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return "bf16" if flags & {"avx512_bf16", "amx_bf16", "bf16"} else "fp32"


def missing_for_graph_mode(device: torch.device) -> str | None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (python3-dev)"
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "a GPU of compute capability 7.0 or more"
        if importlib.util.find_spec("triton") is None:
            return "Triton"
        return None if _runs("CC", "gcc") else "a C compiler that runs (gcc, or $CC)"
    return None if _runs("CXX", "g++") else "a C++ compiler that runs (g++, or $CXX)"


def _runs(variable: str, default: str) -> bool:
    program = shutil.which(os.environ.get(variable, default))
    return bool(
        program and not subprocess.run([program, "--version"], capture_output=True).returncode
    )


def open_hardware(settings: Settings, local_rank: int, local_size: int) -> Hardware:
    device = choose_device(settings.device, local_rank, local_size)
    precision = best_precision(device) if settings.precision == "auto" else settings.precision
    if settings.fp16 and precision == "fp32":
        log.info("This CPU has no bf16 instructions, so fp16=True runs in fp32.")
    missing = missing_for_graph_mode(device) if settings.graph else None
    if missing:
        log.warning("Graph mode needs %s. Running eagerly, which is slower.", missing)
    if settings.num_threads:
        torch.set_num_threads(settings.num_threads)
    if device.type == "cuda":
        timed = settings.cudnn_benchmark and not settings.cudnn_conv_heuristic_search_algo
        torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark = settings.cudnn_enabled, timed
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.allow_tf32 = True
    graph = settings.graph and not missing
    eager = left_eager(settings, generation(device)) if graph else frozenset()
    if eager:
        log.warning(
            "Code with bf16 tensors cannot be compiled for this GPU, so %s runs eagerly, which is "
            "slower and takes more memory. precision=auto with head_storage=fp32 is compiled.",
            "the step" if eager == PARTS else "the head",
        )
    hardware = Hardware(device, DTYPES[precision], graph, eager)
    _name_idle_settings(settings, hardware)
    return hardware


def _name_idle_settings(settings: Settings, hardware: Hardware) -> None:
    cuda = hardware.device.type == "cuda"
    idle = {
        "cuda_graphs": settings.cuda_graphs is True and not (cuda and hardware.compiles),
        "cudnn_enabled": not (settings.cudnn_enabled or cuda),
        "cudnn_benchmark": not (settings.cudnn_benchmark or cuda),
        "cudnn_conv_heuristic_search_algo": settings.cudnn_conv_heuristic_search_algo and not cuda,
        "enable_fuse_model_update_ops": settings.enable_fuse_model_update_ops is not None,
        "enable_fuse_add_to_output": settings.enable_fuse_add_to_output is not None,
    }
    if any(idle.values()):
        names = ", ".join(name for name, unused in idle.items() if unused)
        log.info("No effect on the torch engine (%s): %s.", hardware, names)
