"""Check that a job fits before anything is allocated, and say what would help if it does not."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError
from oneflow_face.system.gpus import gpu_generations, gpu_memory
from oneflow_face.system.resources import host_memory, size_text
from oneflow_face.training.memory.plan import HEAD, MemoryPlan

REFUSAL = "not enough memory"

_WORTH_NAMING = 0.03  # A remedy must save this share of the total.
_MOST_RANKS = 4096
_AMPLE_FRAMEWORK = 3 << 30
# These are bytes for each pixel, and more than any built-in backbone takes at its usual size.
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
    memory = available_memory(plan, context.local_rank, context.local_size)
    ample = settings.image_size**2 * (_AMPLE_WEIGHTS + _AMPLE_ACTIVATIONS * settings.pass_batch)
    # Sizing the backbone loads torch's compiler, which takes a second, so a clear fit skips it.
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
    """Plan everything but the backbone. With `device=cuda` this needs no GPU."""
    settings = backend_for(settings).resolve_device(settings, local_rank, local_size)
    return MemoryPlan(
        settings=settings,
        num_classes=num_classes,
        images=images,
        device=settings.device,
        value_bytes=4 if settings.precision == "fp32" else 2,
        backbone=None,
        generation=min(gpu_generations(), default=None) if settings.device == "cuda" else None,
    )


def with_backbone(plan: MemoryPlan) -> MemoryPlan:
    """Add the backbone to the plan, if the engine can size it."""
    spec = spec_from_settings(plan.settings)
    return replace(plan, backbone=backend_for(plan.settings).footprint(spec))


def available_memory(plan: MemoryPlan, local_rank: int, local_size: int) -> int | None:
    """Return a rank's memory on this node, or None if the plan is for a GPU that is not here."""
    if plan.device == "cuda":
        return gpu_memory(local_rank)
    return host_memory() // local_size


def remedies(plan: MemoryPlan, memory: int) -> Iterator[str]:
    """Yield a line for each change that saves much, with what a rank needs after it."""
    for changes in _candidates(plan.settings):
        with suppress(UserError):  # The engine or another setting rules the change out.
            changed = plan.changed(**changes)
            backend_for(plan.settings).check_settings(changed.settings)
            if changed.total < plan.total * (1 - _WORTH_NAMING):
                words = " ".join(f"{key}={value}" for key, value in changes.items())
                yield f"{words}: {size_text(changed.total)}"
    if ranks := _fewest_ranks(plan, memory):
        more = "num_nodes or device_num_per_node" if plan.device == "cuda" else "num_nodes"
        total = _total_on(plan, ranks)
        yield f"a head split over {ranks} ranks (raise {more}): {size_text(total)}"
    most = plan.most_classes(memory)
    yield f"num_classes of at most {most:,}" if most else "a smaller network or image_size"


def _fewest_ranks(plan: MemoryPlan, memory: int) -> int | None:
    """Find the fewest ranks on which the job fits.

    The need first falls as shards shrink, and then rises with the global batch. One bisection could
    miss that valley, so the search goes in strides of 10%.
    """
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


def _candidates(settings: Settings) -> list[dict[str, object]]:
    """List the changes that may save memory. `remedies` drops those that change nothing."""
    keeps_momentum = settings.head_optimizer == "same"
    return [
        {"model_parallel": True},
        {"head_storage": "bf16"},
        {"head_optimizer": "rowwise" if keeps_momentum else settings.head_optimizer},
        {"activation_checkpointing": True},
        {"batch_size": max(settings.pass_batch // 2, 1)},
        {"embedding_size": max(settings.embedding_size // 2, 2)},
        {"sub_centres": 1},
        {"optimizer": "sgd"},
        {"checkpoint_memory_mb": 0},
    ]
