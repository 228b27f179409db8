"""Whether a job fits, found before anything is allocated, and what would help if it does not."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Teacher
from oneflow_face.errors import UserError
from oneflow_face.system.gpus import gpu_generations, gpu_memory
from oneflow_face.system.resources import host_memory, size_text
from oneflow_face.training.memory.plan import HEAD, MemoryPlan

REFUSAL = "not enough memory"

_WORTH_NAMING = 0.03  # Of the total.
_MOST_RANKS = 4096
_AMPLE_FRAMEWORK = 3 << 30
# Bytes for each pixel: more than any built-in backbone takes at its usual size.
_AMPLE_WEIGHTS, _AMPLE_ACTIVATIONS = 2 << 20, 64 << 10


def check_memory(
    settings: Settings,
    num_classes: int,
    images: int,
    context: RankContext,
    teacher: Teacher | None = None,
) -> None:
    """Refuse a job that does not fit this rank's device, unless `memory_check` is off."""
    if not settings.memory_check:
        return
    plan = certain_plan(settings, num_classes, images, context.local_rank, context.local_size)
    plan = replace(plan, teacher=teacher)
    memory = room(plan, context.local_rank, context.local_size)
    ample = settings.image_size**2 * (_AMPLE_WEIGHTS + _AMPLE_ACTIVATIONS * settings.batch_size)
    # Sizing the backbone loads torch's compiler, which takes a second.
    if memory is not None and plan.total + _AMPLE_FRAMEWORK + ample > memory:
        require_fit(with_backbone(plan), memory)


def require_fit(plan: MemoryPlan, memory: int) -> None:
    if plan.total <= memory:
        return
    where = "its GPU has" if plan.device == "cuda" else "its share of the node's memory is"
    need = f"{'about' if plan.backbone else 'over'} {size_text(plan.total)}"
    head = size_text(plan.device_parts()[HEAD])
    advice = "".join(f"\n  {line}" for line in remedies(plan, memory))
    raise UserError(
        f"{REFUSAL}: a rank needs {need}, of which {head} is for its {len(plan.shard):,} classes, "
        f"and {where} {size_text(memory)}. `oneflow-face plan` shows every part, and "
        f"memory_check=False starts anyway. These would help:{advice}"
    )


def certain_plan(
    settings: Settings, num_classes: int, images: int, local_rank: int = 0, local_size: int = 1
) -> MemoryPlan:
    """A plan without the backbone. With `device=cuda` it needs no GPU."""
    device: str = settings.device
    half, generations = settings.precision != "fp32", [] if device == "cpu" else gpu_generations()
    if _has_torch(settings):
        from oneflow_face.engines.torch.device import (
            best_precision,
            choose_device,
            missing_for_graph_mode,
        )

        found = choose_device("cpu" if device == "cuda" else device, local_rank, local_size)
        device = found.type if device == "auto" else device
        if device == "cpu" and settings.precision == "auto":
            half = best_precision(found) != "fp32"
        if device == found.type and missing_for_graph_mode(found):
            settings = settings.changed(graph=False)
    elif device == "auto":
        device = "cuda" if gpu_memory(local_rank) else "cpu"
    generation = min(generations, default=None) if device == "cuda" else None
    return MemoryPlan(settings, num_classes, images, device, 2 if half else 4, None, generation)


def with_backbone(plan: MemoryPlan) -> MemoryPlan:
    """The whole plan, if the engine is torch and the backbone's shapes can be traced."""
    if not _has_torch(plan.settings):
        return plan
    from oneflow_face.engines.torch.backbone.footprint import footprint

    return replace(plan, backbone=footprint(spec_from_settings(plan.settings)))


def room(plan: MemoryPlan, local_rank: int, local_size: int) -> int | None:
    """A rank's memory on this node. None if the plan is for a GPU that is not here."""
    if plan.device == "cuda":
        return gpu_memory(local_rank)
    return host_memory() // local_size


def remedies(plan: MemoryPlan, memory: int) -> Iterator[str]:
    """One line for each change that saves much, with what a rank needs after it."""
    for changes in _candidates(plan.settings):
        with suppress(UserError):  # Another setting rules the change out.
            if (total := plan.changed(**changes).total) < plan.total * (1 - _WORTH_NAMING):
                words = " ".join(f"{key}={value}" for key, value in changes.items())
                yield f"{words}: {size_text(total)}"
    if ranks := _fewest_ranks(plan, memory):
        more = "num_nodes or device_num_per_node" if plan.device == "cuda" else "num_nodes"
        total = _total_on(plan, ranks)
        yield f"a head split over {ranks} ranks (raise {more}): {size_text(total)}"
    most = plan.most_classes(memory)
    yield f"num_classes of at most {most:,}" if most else "a smaller network or image_size"


def _fewest_ranks(plan: MemoryPlan, memory: int) -> int | None:
    """In short strides, as the need falls with the shard and then rises with the global batch."""
    ranks = plan.settings.world_size
    while ranks < _MOST_RANKS:
        stride = range(ranks + 1, math.ceil(1.1 * ranks) + 1)
        ranks = stride[-1]
        if _total_on(plan, ranks) <= memory:
            return stride[bisect_left(stride, True, key=lambda n: _total_on(plan, n) <= memory)]
    return None


def _total_on(plan: MemoryPlan, ranks: int) -> int:
    settings = plan.settings.with_nodes(ranks, device_num_per_node=1, model_parallel=True)
    return replace(plan, settings=settings).total


def _candidates(settings: Settings) -> Iterator[dict[str, object]]:
    yield {"model_parallel": True}
    if settings.engine == "torch":
        yield {"head_storage": "bf16"}
        if settings.head_optimizer == "same":
            yield {"head_optimizer": "rowwise"}
        yield {"activation_checkpointing": True}
    if settings.batch_size > 1:
        yield {"batch_size": settings.batch_size // 2}
    yield {"embedding_size": max(settings.embedding_size // 2, 2)}
    yield {"sub_centres": 1}
    yield {"optimizer": "sgd"}
    yield {"checkpoint_memory_mb": 0}


def _has_torch(settings: Settings) -> bool:
    return settings.engine == "torch" and find_spec("torch") is not None
