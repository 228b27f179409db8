"""The memory plan of a config, as figures and in words."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.parts import recordio_at
from oneflow_face.data.datasets.recordio import open_recordio
from oneflow_face.errors import UserError
from oneflow_face.system.memory import size_text
from oneflow_face.training.inputs import open_training_set
from oneflow_face.training.memory.check import certain_plan, remedies, room, with_backbone
from oneflow_face.training.memory.plan import CHECKPOINT, Parts

Result = dict[str, Any]

_MIB = 2**20


def counts(settings: Settings) -> tuple[int, int]:
    """Classes and images. The data is opened only if `num_classes` is not given."""
    if settings.num_classes:
        return settings.num_classes, settings.num_image or 0
    path = Path(settings.ofrecord_path).expanduser() if settings.ofrecord_path else None
    if path and (rec := recordio_at(path, settings.part_name_prefix)):
        labels = open_recordio(rec).labels  # Counting needs no conversion.
        return int(labels.max()) + 1, len(labels)
    if not (path and (dataset := open_training_set(settings))):
        raise UserError(
            "the number of classes is not known. Set it, as in num_classes=100000, or give "
            "ofrecord_path."
        )
    return dataset.num_classes, len(dataset)


def plan_job(settings: Settings, memory: int | None = None, ranks: int | None = None) -> Result:
    """`memory` is a rank's; unset, what it would have on this node."""
    local_size = settings.device_num_per_node
    if ranks:
        settings = settings.model_copy(update={"num_nodes": ranks, "device_num_per_node": 1})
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


def describe(result: Result) -> str:
    return "\n".join(_lines(result))


def _lines(result: Result) -> Iterator[str]:
    device = "GPU" if result["device"] == "cuda" else "CPU"
    mode = "graph mode" if result["head_compiled"] else "graph mode, eager head"
    yield (
        f"{result['network']}, {result['num_classes']:,} classes, batch {result['batch_size']} on "
        f"{result['ranks']} {device} rank(s), {result['activation_bits']}-bit activations, "
        f"{mode if result['graph'] else 'eager'}"
    )
    total = {"total" if result["complete"] else "at least": result["total_mb"]}
    yield from _table("Memory of a rank", result["parts_mb"] | total)
    if not result["complete"]:
        yield "  The backbone and the logits cannot be counted for this engine or network."
    yield from _table("On its host", result["host_parts_mb"])
    sent = {f"sent: {name}": size for name, size in result["sent_mb"].items() if size}
    head = {"the head's rows, read and written": result["head_traffic_mb"]}
    yield from _table("Traffic of a rank in one step", head | sent)
    if "fits" not in result:
        yield "There is no GPU here. Give its size, as in --memory 24GiB, to see what fits."
        return
    verdict = "fits" if result["fits"] else "does not fit"
    verdict = "may fit" if result["fits"] and not result["complete"] else verdict
    yield (
        f"It {verdict} in {size_text(result['memory_mb'] * _MIB)} a rank, which holds a job of up "
        f"to {result['most_classes']:,} classes."
    )
    if result["remedies"]:
        yield from ["These would help:", *(f"  {line}" for line in result["remedies"])]


def _table(title: str, sizes: Mapping[str, float]) -> Iterator[str]:
    if sizes:
        yield title
    for name, size in sizes.items():
        yield f"  {name:<48}{size_text(size * _MIB):>14}"


def _in_mib(parts: Parts) -> dict[str, float]:
    return {name: size / _MIB for name, size in parts.items()}
