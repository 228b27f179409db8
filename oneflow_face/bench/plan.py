"""The plan of a config: memory, traffic, length and disk."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneflow_face.bench.speed import read_speed
from oneflow_face.config.settings import DataSettings, LaunchT, RunSettings, Settings
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.formats.containers.series import is_present
from oneflow_face.errors import UserError
from oneflow_face.system.gpus import gpu_memory
from oneflow_face.system.resources import host_memory, rank_cpus
from oneflow_face.system.urls import is_url
from oneflow_face.training.init.growth import find_growth
from oneflow_face.training.init.inputs import find_training_set, open_training_data
from oneflow_face.training.init.teacher import open_teacher
from oneflow_face.training.memory.check import (
    available_memory,
    certain_plan,
    remedies,
    with_backbone,
)
from oneflow_face.training.memory.node import disk_bytes, node_parts, page_cache, unmeasured
from oneflow_face.training.memory.plan import CHECKPOINT, MARGIN, NCCL, MemoryPlan, Parts
from oneflow_face.training.schedule import Schedule
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.fetch import holds_model
from oneflow_face.weights.open import resolve_path
from oneflow_face.weights.run_files import readable_manifests

log = logging.getLogger(__name__)

Result = dict[str, Any]

_MIB = 2**20
_DECODE_THREADS = 8  # The most that a rank starts by itself.


def counts(settings: Settings, images: Images | None = None) -> tuple[int, int]:
    """Count the classes and the images, opening the data only if needed. 0 images is unknown."""
    grows = settings.head_init == "keep"
    if images is None and settings.ofrecord_path and (grows or not settings.num_classes):
        images = _open_images(settings)
    if not (classes := settings.num_classes or (images and images.num_classes)):
        raise UserError(
            "the number of classes is not known. Set it, as in num_classes=100000, or give "
            "ofrecord_path."
        )
    if grows:
        classes = find_growth(settings, images, _own_checkpoint(settings)).num_classes
    if settings.use_synthetic_data:
        return classes, len(open_training_data(settings, None))
    return classes, len(images) if images else settings.num_image or 0


def _own_checkpoint(settings: RunSettings) -> tuple[Path, Manifest] | None:
    """Find the run's latest checkpoint. With one, a grown head no longer needs its source run."""
    if not settings.output or (settings.overwrite and not settings.resume):
        return None
    if is_url(settings.output) and not holds_model(settings.output):
        return None
    return next(iter(readable_manifests(resolve_path(settings.output)).items()), None)


def on_ranks(settings: LaunchT, ranks: int) -> LaunchT:
    """Spread the ranks over equal nodes, as large as `device_num_per_node` allows."""
    per_node = math.gcd(ranks, settings.device_num_per_node)
    return settings.with_nodes(ranks // per_node, device_num_per_node=per_node)


def for_another_machine(settings: Settings) -> Settings:
    """Read `device=auto` as `cuda`, as a plan for another machine is usually for GPUs."""
    if settings.device != "auto" or gpu_memory(0):
        return settings
    log.warning("There is no GPU here, but this plan is for GPUs. Add device=cpu to plan for CPUs.")
    return settings.changed(device="cuda")


def cpus_for_rank(settings: Settings, device: str) -> int:
    """Count a rank's CPUs. With a GPU, it needs one to launch work beside those that decode."""
    if device == "cuda":
        return settings.decode_threads + 1 if settings.decode_threads else _DECODE_THREADS
    return settings.num_threads or rank_cpus(settings.device_num_per_node)


def plan_job(
    settings: Settings,
    memory: int | None = None,
    node_memory: int | None = None,
    speed: str | None = None,
    disk_speed: int = 500 * _MIB,
) -> Result:
    """Plan a job for a rank's `memory` and a node's `node_memory`, by default this machine's.

    `disk_speed` is the bytes that the run's output takes in a second, from all ranks together.
    """
    images, per_node = _images_if_here(settings), settings.device_num_per_node
    num_classes, num_images = counts(settings, images)
    plan = replace(
        with_backbone(certain_plan(settings, num_classes, num_images)),
        teacher=open_teacher(settings),
    )
    if plan.device == "cuda" and not gpu_memory(0):  # This machine's cores are not the nodes'.
        plan = plan.changed(decode_threads=settings.decode_threads or _DECODE_THREADS)
    if plan.device == "cpu":  # Ranks share their node's memory, so either size gives the other.
        node_memory = node_memory or (memory and memory * per_node)
        memory = memory or (node_memory and node_memory // per_node)
    return {
        "network": settings.network,
        "num_classes": plan.num_classes,
        "classes_per_rank": len(plan.shard),
        "ranks": settings.world_size,
        "nodes": settings.num_nodes,
        "batch_size": settings.pass_batch,
        "device": plan.device,
        "activation_bits": 8 * plan.value_bytes,
        "graph": plan.compiles("backbone"),
        "head_compiled": plan.compiles("head"),
        "complete": plan.backbone is not None,
        **_rank(plan, available_memory(plan, 0, per_node) if memory is None else memory),
        **_node(plan, node_memory, images),
        **_length(plan, speed),
        **_disk(plan, disk_speed),
        "unmeasured": unmeasured(plan),
    }


def _rank(plan: MemoryPlan, memory: int | None) -> Result:
    parts = plan.device_parts()
    unseen_by_bench = sum(parts.get(name, 0) for name in (CHECKPOINT, NCCL, MARGIN))
    result = {
        "parts_mb": _in_mib(parts),
        "total_mb": plan.total / _MIB,
        "step_mb": (plan.total - unseen_by_bench) / _MIB,
        "host_parts_mb": _in_mib(plan.host_parts() if plan.device == "cuda" else {}),
        "sent_mb": _in_mib(plan.sent()),
        "head_traffic_mb": plan.head_traffic() / _MIB,
    }
    if memory is None:
        return result
    fits = plan.total <= memory
    return result | {
        "memory_mb": memory / _MIB,
        "fits": fits,
        "most_classes": plan.most_classes(memory),
        "remedies": [] if fits else list(remedies(plan, memory)),
    }


def _node(plan: MemoryPlan, memory: int | None, images: Images | None) -> Result:
    data, here = _data_bytes(plan, images), memory is None
    if plan.settings.stage_dir and data is None:
        raise UserError(
            "a node's memory must hold the copy in stage_dir, whose size is not known. Give "
            "num_image, or plan where the data is."
        )
    parts = node_parts(plan, staged=data if data and plan.settings.stage_dir else 0)
    memory = host_memory() if memory is None else memory
    return {
        "node_parts_mb": _in_mib(parts),
        "host_mb": sum(parts.values()) / _MIB,
        "page_cache_mb": page_cache(plan, data) / _MIB,
        "host_memory_mb": memory / _MIB,
        "host_is_this_machine": here,
        "host_fits": sum(parts.values()) <= memory,
    }


def _data_bytes(plan: MemoryPlan, images: Images | None) -> int | None:
    """Size the dataset's parts. If they are not here, allow a JPEG one byte for each pixel."""
    if plan.settings.use_synthetic_data:
        return 0
    if isinstance(images, OFRecordImages):
        return sum(part.stat().st_size for part in images.parts)
    return plan.images * plan.settings.image_size**2 or None


def _length(plan: MemoryPlan, given_speed: str | None) -> Result:
    settings = plan.settings.changed(num_classes=plan.num_classes)
    steps, per_epoch = settings.total_steps, None
    if plan.images:
        schedule = Schedule(settings, plan.images)
        steps, per_epoch = schedule.total_steps, schedule.steps_per_epoch
    steps = steps and min(steps, settings.max_steps or steps)
    result: Result = {"steps": steps, "steps_per_epoch": per_epoch, "hours": None}
    if given_speed is None:
        return result
    speed = read_speed(given_speed, settings, plan.device)
    if not steps:
        raise UserError("--speed needs the run's length. Give num_image, total_steps or the data.")
    return result | {
        "hours": steps * settings.global_batch / speed.images_per_s / 3600,
        "images_per_s": speed.images_per_s,
        "speed_source": speed.source,
    }


def _disk(plan: MemoryPlan, disk_speed: int) -> Result:
    checkpoint = plan.checkpoint_bytes() / _MIB
    return {
        "checkpoint_mb": checkpoint,
        "disk_mb": disk_bytes(plan) / _MIB,
        "disk_mb_per_s": disk_speed / _MIB,
        "save_seconds": plan.checkpoint_bytes() / disk_speed,
        **stop_figures(checkpoint, plan.settings.grace_period),
    }


def stop_figures(checkpoint_mb: float, grace_period: float) -> Result:
    return {"grace_period": grace_period, "stop_mb_per_s": checkpoint_mb / grace_period}


def _images_if_here(settings: DataSettings) -> Images | None:
    """Open the data if it is on this machine, as training prefers its counts to `num_image`."""
    if not (settings.ofrecord_path and is_present(Path(settings.ofrecord_path))):
        return None
    try:
        return _open_images(settings)
    except UserError as error:
        if not settings.num_classes:
            raise
        log.warning("Planning without the data: %s", error)
        return None


def _open_images(settings: DataSettings) -> Images | None:
    source = find_training_set(settings)
    return source.open(only_counting=True) if source else None  # Counting needs no conversion.


def _in_mib(parts: Parts) -> dict[str, float]:
    return {name: size / _MIB for name, size in parts.items()}
