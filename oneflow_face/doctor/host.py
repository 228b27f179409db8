"""Checks of a rank's node, for any engine. Each returns whether it passed, and the detail."""

import platform
import shutil
from pathlib import Path

from oneflow_face import __version__
from oneflow_face.config.settings import EngineSettings, Settings
from oneflow_face.data.loader.loader import decode_threads
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.backend import Finding
from oneflow_face.system.gpus import driver_cuda, driver_failure, gpu_memory, visible_gpus
from oneflow_face.system.resources import host_memory, own_allowance, rank_cpus, size_text
from oneflow_face.training.memory.check import (
    available_memory,
    certain_plan,
    require_fit,
    with_backbone,
)

_SHM = Path("/dev/shm")
# NVIDIA's advice for containers is 1 GiB, on nodes of up to eight GPUs.
_SHM_PER_GPU = 128 << 20


def versions() -> Finding:
    python = platform.python_version()
    return True, f"oneflow-face {__version__}, Python {python}, {platform.platform()}."


def driver(settings: EngineSettings) -> Finding:
    if failure := driver_failure():
        return settings.device == "cpu", (
            f"The NVIDIA driver does not start ({failure}). Check nvidia-smi, and reboot after "
            "an update of the driver."
        )
    if gpus := visible_gpus():
        major, minor = driver_cuda()
        return True, f"For CUDA {major}.{minor}, with {', '.join(map(str, gpus))}."
    if settings.device == "cuda":
        return False, (
            "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, start the container "
            "with --gpus all, or use device=cpu."
        )
    return True, "No GPU is visible."


def cpus(settings: Settings, on_gpu: bool) -> Finding:
    share, own = rank_cpus(), own_allowance()
    quota = f", a cgroup quota of {min(own['quotas'].values()):g}" if own["quotas"] else ""
    found = (
        f"{share} for the rank (a mask of {len(own['mask'])}{quota}), and "
        f"{decode_threads(settings)} decode thread(s)."
    )
    if on_gpu and share < 2:
        return False, (
            f"{found} The GPU will wait, as one CPU must both decode and launch its work. Raise "
            "Slurm's --cpus-per-task or the container's CPU limit, or lower device_num_per_node."
        )
    return True, found


def memory(settings: Settings, context: RankContext, on_gpu: bool) -> Finding:
    host = host_memory() // context.local_size
    found = f"{size_text(host)} of the node's for the rank"
    if on_gpu and (gpu := gpu_memory(context.local_rank)):
        found += f", and {size_text(gpu)} on its GPU"
    if not settings.num_classes:
        return True, f"{found}. Give num_classes to learn whether the job fits."
    plan = certain_plan(
        settings,
        num_classes=settings.num_classes,
        images=settings.num_image or 0,
        local_rank=context.local_rank,
        local_size=context.local_size,
    )
    plan = with_backbone(plan)
    available = available_memory(plan, context.local_rank, context.local_size)
    if settings.memory_check and available:
        require_fit(plan, available)
    found += f". The job needs {'about' if plan.backbone else 'over'} {size_text(plan.total)}."
    if on_gpu and (on_host := sum(plan.host_parts().values())) > host:
        return False, (
            f"{found} It needs {size_text(on_host)} more on the host. Lower checkpoint_memory_mb "
            "or decode_threads, or raise the job's memory limit."
        )
    return True, found


def shared_memory(context: RankContext, on_gpu: bool) -> Finding:
    free = shutil.disk_usage(_SHM).free if _SHM.is_dir() else 0
    found, wanted = f"{size_text(free)} free in /dev/shm.", _SHM_PER_GPU * context.local_size
    if not on_gpu or context.local_size == 1:
        return True, f"{found} Only several GPUs on a node talk through it."
    if free < wanted:
        return False, (
            f"{found} Give NCCL {size_text(wanted)} or more: --shm-size in Docker, or an emptyDir "
            "with medium: Memory in Kubernetes."
        )
    return True, found
