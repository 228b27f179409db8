"""Refusing a benchmark that would drive the host into its out-of-memory killer."""

from dataclasses import replace

import psutil

from oneflow_face.bench.request import Request
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext
from oneflow_face.system.memory import host_memory, size_text
from oneflow_face.training.memory.check import (
    REFUSAL,
    certain_plan,
    require_fit,
    room,
    with_backbone,
)
from oneflow_face.training.memory.plan import CHECKPOINT, MemoryPlan

_DENSE_COPIES = 4  # Of the shard: centres, momentum, gradient, and gradient with decay.
_SAMPLED_COPIES = 4  # Of the rows in use, and of the logits.


def check_room(settings: Settings, request: Request, context: RankContext) -> None:
    """Unlike `train`, it counts only the host memory that is free now."""
    if not settings.memory_check:
        return
    place = context.local_rank, context.local_size
    plan = with_backbone(certain_plan(settings, settings.num_classes or 0, 0, *place))
    if request.only == "head" and plan.backbone:
        plan = replace(plan, backbone=type(plan.backbone)())
    memory = room(plan, *place)
    if memory is None:
        return
    if plan.device == "cpu":
        free = host_memory(free_only=True) // context.local_size
        memory = min(memory, free + psutil.Process().memory_info().rss)
    need = plan.total - plan.device_parts().get(CHECKPOINT, 0)
    if need > memory:
        require_fit(plan, memory)
    if request.baseline and (both := need + _baseline_bytes(plan)) > memory:
        raise UserError(
            f"{REFUSAL}: with the baseline a rank needs about {size_text(both)}, and has "
            f"{size_text(memory)}. Leave out --baseline, or lower num_classes or batch_size."
        )


def _baseline_bytes(plan: MemoryPlan) -> int:
    settings, backbone = plan.settings, plan.backbone
    rows, width = plan.shard.budget(settings.sample_rate), settings.embedding_size
    values = _DENSE_COPIES * len(plan.shard) * width
    values += _SAMPLED_COPIES * rows * (width + settings.global_batch)
    if backbone:
        activations = backbone.saved * settings.batch_size // (2 if plan.device == "cuda" else 1)
        values += _DENSE_COPIES * backbone.parameters + activations
    return 4 * values
