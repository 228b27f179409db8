"""The memory plan of a config."""

from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.inputs import find_training_set
from oneflow_face.training.memory.check import certain_plan, remedies, room, with_backbone
from oneflow_face.training.memory.plan import CHECKPOINT, Parts

Result = dict[str, Any]

_MIB = 2**20


def counts(settings: Settings) -> tuple[int, int]:
    """Classes and images. The data is opened only if `num_classes` is not given."""
    if settings.num_classes:
        return settings.num_classes, settings.num_image or 0
    if not (settings.ofrecord_path and (source := find_training_set(settings))):
        raise UserError(
            "the number of classes is not known. Set it, as in num_classes=100000, or give "
            "ofrecord_path."
        )
    images = source.open()  # Counting needs no conversion.
    return images.num_classes, len(images)


def plan_job(settings: Settings, memory: int | None = None, ranks: int | None = None) -> Result:
    """`memory` is a rank's; unset, what it would have on this node."""
    local_size = settings.device_num_per_node
    if ranks:
        settings = settings.with_nodes(ranks, device_num_per_node=1)
    plan = with_backbone(certain_plan(settings, *counts(settings)))
    if memory is None:
        memory = room(plan, 0, local_size)
    parts = plan.device_parts()
    result = {
        "network": settings.network,
        "num_classes": plan.num_classes,
        "classes_per_rank": len(plan.shard),
        "ranks": settings.world_size,
        "batch_size": settings.batch_size,
        "device": plan.device,
        "activation_bits": 8 * plan.value_bytes,
        "graph": plan.compiles("backbone"),
        "head_compiled": plan.compiles("head"),
        "complete": plan.backbone is not None,
        "parts_mb": _in_mib(parts),
        "total_mb": plan.total / _MIB,
        "step_mb": (plan.total - parts.get(CHECKPOINT, 0)) / _MIB,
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


def _in_mib(parts: Parts) -> dict[str, float]:
    return {name: size / _MIB for name, size in parts.items()}
