"""A benchmark on one rank."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from statistics import median
from typing import Any

from oneflow_face.bench.fit import check_room
from oneflow_face.bench.loading import time_loading
from oneflow_face.bench.plan import counts
from oneflow_face.bench.request import Request
from oneflow_face.bench.subject import Workload
from oneflow_face.bench.timing import Clock, summarise, turn_of
from oneflow_face.bench.whole_step import whole_step
from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.shard import shard_of
from oneflow_face.engines.select import held_shard, open_engine
from oneflow_face.ranks.context import RankContext
from oneflow_face.training.inputs import open_training_data

log = logging.getLogger(__name__)

Result = dict[str, Any]

_LEFT_OUT = {
    "step": "reading and decoding images, validation, checkpoints and logging",
    "head": "images, the backbone and its all-reduce",
    "data": "the training step, which competes for the same cores",
}


def bench(settings: Settings, context: RankContext, arguments: Mapping[str, Any]) -> Result:
    """`arguments` are the fields of a `Request`."""
    request = Request(**arguments)
    request.check(settings)  # torchrun or Slurm may have changed the number of ranks.
    clock, part = Clock(request, context), request.only or "step"
    if part == "data":
        figures = time_loading(settings, clock)
    else:
        settings = _synthetic(request.as_seen_by_a_rank(settings))
        check_room(settings, request, context)
        with ExitStack() as stack:
            started = time.perf_counter()
            subject = _open_subject(settings, request, context, stack)
            opening = time.perf_counter() - started  # An engine compiles as it opens.
            figures = _measure(subject, settings, clock)
            figures["warm_up_s"] += opening
    return {
        "part": part,
        "network": settings.network,
        "num_classes": settings.num_classes,
        "sample_rate": settings.sample_rate,
        "batch_size": settings.batch_size,
        "ranks": settings.world_size,
        "simulated": bool(request.simulate_ranks),
        **figures,
        "leaves_out": _LEFT_OUT[part],
    }


def _synthetic(settings: Settings) -> Settings:
    update = {"num_classes": counts(settings)[0], "num_image": None, "use_synthetic_data": True}
    return settings.model_copy(update=update)


def _open_subject(
    settings: Settings, request: Request, context: RankContext, stack: ExitStack
) -> Workload:
    training_data, spec = open_training_data(settings, None), spec_from_settings(settings)
    shard = held_shard(settings, training_data.num_classes, context)
    if request.simulate_ranks and settings.model_parallel:
        shard = shard_of(training_data.num_classes, 0, request.simulate_ranks)

    def batches() -> Loader:
        return stack.enter_context(closing(Loader(settings, training_data, shard, context.rank)))

    if settings.engine != "torch":
        engine = open_engine(settings, spec, context, shard, training_data.num_classes)
        return whole_step(settings, engine, shard, batches(), context)

    from oneflow_face.bench.torch.subjects import Rig

    rig = Rig(settings, context, shard)
    return rig.head(training_data) if request.only == "head" else rig.whole_step(spec, batches)


def _measure(subject: Workload, settings: Settings, clock: Clock) -> Result:
    context = clock.context
    log.info("Warming up: %s.", subject.description)
    turns = {"ours": turn_of(subject.step, subject.wait, subject.burst)}
    warm_up = clock.warm_up(turns["ours"])
    split = clock.split(subject.step, subject.phases)
    if subject.burst > 1:  # On a GPU, where the split has dropped any CUDA graphs.
        clock.warm_up(turns["ours"])
    peak_bytes = subject.peak_bytes()  # Before anything else is built in this process.

    rivals = {"floor": subject.open_floor}
    if clock.request.baseline:
        rivals["baseline"] = subject.open_baseline
    for name, open_rival in rivals.items():
        if open_rival:
            turns[name] = turn_of(open_rival(), subject.wait, subject.burst)
            clock.warm_up(turns[name])
    timings = clock.race(turns)
    if len(turns) == 1:
        peak_bytes = subject.peak_bytes()

    ours = median(timings["ours"])
    figures = summarise(timings["ours"], settings.global_batch) | {
        "engine": subject.description,
        "steps_per_timing": subject.burst,
        "warm_up_s": warm_up,
        "split_ms": split,
        "peak_memory_mb": max(context.group.share(peak_bytes)) / 2**20,
        "memory": subject.memory,
    }
    if subject.flops and subject.peak_flops:
        reached, peak = subject.flops / ours, subject.peak_flops()
        figures |= {
            "gflops": reached / 1e9,
            "peak_gflops": peak / 1e9,
            "peak_share": reached / peak,
        }
    if "floor" in timings:
        figures["floor_ms"] = 1000 * median(timings["floor"])
    if "baseline" in timings:
        figures["baseline"] = summarise(timings["baseline"], settings.global_batch)
        figures["speedup"] = median(timings["baseline"]) / ours
    return figures
