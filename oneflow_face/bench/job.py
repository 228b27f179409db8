"""A benchmark on one rank."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import Any

import psutil

from oneflow_face.bench.loading import time_loading
from oneflow_face.bench.options import BenchOptions
from oneflow_face.bench.plan import counts
from oneflow_face.bench.speed import timed_job
from oneflow_face.bench.timing import Clock, summarise, turn_of
from oneflow_face.bench.workload import Workload, whole_step
from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.backend import Footprint
from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.select import backend_for, held_shard, open_engine
from oneflow_face.errors import UserError
from oneflow_face.system.resources import host_memory, size_text
from oneflow_face.training.init.inputs import open_training_data
from oneflow_face.training.init.teacher import open_teacher
from oneflow_face.training.memory import check
from oneflow_face.training.memory.plan import CHECKPOINT, MemoryPlan

log = logging.getLogger(__name__)

Result = dict[str, Any]

_LEFT_OUT = {
    "step": "reading and decoding images, validation, checkpoints and logging",
    "head": "images, the backbone and its all-reduce",
    "data": "the training step, which competes for the same cores",
}
_DENSE_COPIES = 4  # The baseline has centres, momentum, a gradient, and a gradient with decay.
_SAMPLED_COPIES = 4  # It holds this many copies of the sampled rows and of the logits.


def bench(settings: Settings, context: RankContext, arguments: Mapping[str, Any]) -> Result:
    """Run one rank of a benchmark. `arguments` are the fields of a `BenchOptions`."""
    options = BenchOptions(**arguments)
    options.check(settings)  # torchrun or Slurm may have changed the number of ranks.
    clock, part = Clock(options, context), options.only or "step"
    if options.only and settings.teacher:
        log.warning("teacher has no effect with --only %s.", part)
        settings = settings.changed(teacher=None)
    if part == "data":
        figures = time_loading(settings, clock)
    else:
        settings = options.measured(settings).changed(
            num_classes=counts(settings)[0], num_image=None, use_synthetic_data=True
        )
        teacher = None if options.only else open_teacher(settings, context)
        _check_memory(settings, teacher, options, context)
        with ExitStack() as stack:
            started = time.perf_counter()
            workload = _open_workload(settings, teacher, options, context, stack)
            opening = time.perf_counter() - started  # An engine compiles as it opens.
            figures = _measure(workload, settings.global_batch, clock)
            figures["warm_up_s"] += opening
    return {
        "part": part,
        **timed_job(settings),
        "simulated": bool(options.simulate_ranks),
        **figures,
        "leaves_out": _LEFT_OUT[part],
    }


def _check_memory(
    settings: Settings, teacher: Teacher | None, options: BenchOptions, context: RankContext
) -> None:
    """Refuse a job that does not fit. Unlike `train`, count only the host's free memory."""
    if not settings.memory_check:
        return
    plan = check.certain_plan(
        settings,
        num_classes=settings.num_classes or 0,
        images=0,
        local_rank=context.local_rank,
        local_size=context.local_size,
    )
    plan = replace(check.with_backbone(plan), teacher=teacher)
    if options.only == "head" and plan.backbone:
        plan = replace(plan, backbone=Footprint())
    memory = check.available_memory(plan, context.local_rank, context.local_size)
    if memory is None:
        return
    if plan.device == "cpu":
        free = host_memory(free_only=True) // context.local_size
        memory = min(memory, free + psutil.Process().memory_info().rss)
    need = plan.total - plan.device_parts().get(CHECKPOINT, 0)
    if need > memory:
        check.require_fit(plan, memory)
    if options.baseline and (both := need + _baseline_bytes(plan)) > memory:
        raise UserError(
            f"{check.REFUSAL}: with the baseline a rank needs about {size_text(both)}, and has "
            f"{size_text(memory)}. Leave out --baseline, or lower num_classes or batch_size."
        )


def _baseline_bytes(plan: MemoryPlan) -> int:
    settings, backbone = plan.settings, plan.backbone
    rows, width = plan.shard.budget(settings.sample_rate), settings.embedding_size
    values = _DENSE_COPIES * len(plan.shard) * width
    values += _SAMPLED_COPIES * rows * (width + settings.global_batch)
    if backbone:
        activations = backbone.saved * settings.pass_batch // (2 if plan.device == "cuda" else 1)
        values += _DENSE_COPIES * backbone.parameters + activations
    return 4 * values


def _open_workload(
    settings: Settings,
    teacher: Teacher | None,
    options: BenchOptions,
    context: RankContext,
    stack: ExitStack,
) -> Workload:
    training_data, spec = open_training_data(settings, None), spec_from_settings(settings)
    shard = held_shard(settings, training_data.num_classes, context)
    if options.simulate_ranks and settings.model_parallel:
        shard = shard_of(training_data.num_classes, 0, options.simulate_ranks)

    def batches() -> Loader:
        return stack.enter_context(closing(Loader(settings, training_data, shard, context.rank)))

    if not backend_for(settings).loads_torch:
        engine = open_engine(settings, spec, context, shard, training_data.num_classes)
        return whole_step(settings, engine, shard, batches(), context)

    from oneflow_face.bench.torch.workloads import TorchWorkloads

    workloads = TorchWorkloads(settings, context, shard)
    if options.only == "head":
        return workloads.head(training_data)
    return workloads.whole_step(spec, teacher, batches)


def _measure(workload: Workload, global_batch: int, clock: Clock) -> Result:
    context = clock.context
    log.info("Warming up: %s.", workload.description)
    turns = {"ours": turn_of(workload.step, workload.wait, workload.burst)}
    warm_up = clock.warm_up(turns["ours"])
    split = clock.split(workload.step, workload.phases)
    if workload.burst > 1:  # On a GPU, timing the phases has dropped any CUDA graphs.
        clock.warm_up(turns["ours"])
    peak_bytes = workload.peak_bytes()  # Read it before the floor or the baseline is built.

    open_baseline = workload.open_baseline if clock.options.baseline else None
    for name, open_reference in {"floor": workload.open_floor, "baseline": open_baseline}.items():
        if open_reference:
            turns[name] = turn_of(open_reference(), workload.wait, workload.burst)
            clock.warm_up(turns[name])
    timings = clock.interleave(turns)
    if len(turns) == 1:
        peak_bytes = workload.peak_bytes()

    ours = median(timings["ours"])
    figures = summarise(timings["ours"], global_batch) | {
        "engine": workload.description,
        "steps_per_timing": workload.burst,
        "warm_up_s": warm_up,
        "split_ms": split,
        "peak_memory_mb": max(context.group.all_gather_object(peak_bytes)) / 2**20,
        "memory": workload.memory,
    }
    if workload.flops and workload.peak_flops:
        reached, peak = workload.flops / ours, workload.peak_flops()
        figures |= {
            "gflops": reached / 1e9,
            "peak_gflops": peak / 1e9,
            "peak_share": reached / peak,
        }
    if "floor" in timings:
        figures["floor_ms"] = 1000 * median(timings["floor"])
    if "baseline" in timings:
        figures["baseline"] = summarise(timings["baseline"], global_batch)
        figures["speedup"] = median(timings["baseline"]) / ours
    return figures
