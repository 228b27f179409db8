"""A step that is ready to be timed, with what it is to be compared with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from oneflow_face.bench.timing import Step, peak_host_bytes
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.interface import Engine, Rates
from oneflow_face.engines.phases import Phases

# Low enough that noise does not diverge without a warm-up. The rate costs no time.
LR = 1e-3
_DISTINCT_CENTRES = 4096


@dataclass(frozen=True)
class Workload:
    description: str
    step: Step
    wait: Step
    """This returns once the device is idle."""
    phases: Phases
    burst: int = 1
    """The number of steps in one timing."""
    memory: str = "host"
    peak_bytes: Callable[[], int] = peak_host_bytes
    flops: int | None = None
    """The operations of one rank's matrix products and direct convolutions in a step."""
    peak_flops: Callable[[], float] | None = None
    open_floor: Callable[[], Step] | None = None
    open_baseline: Callable[[], Step] | None = None


def whole_step(
    settings: Settings, engine: Engine, shard: Shard, batches: Iterator[Batch], context: RankContext
) -> Workload:
    """Prepare the step as `train` takes it, on any engine."""
    for first, centres in quick_centres(settings, shard):
        engine.load_rows(first, {"centres": centres})
    rates = Rates(LR, LR)

    def step() -> None:
        with engine.data_wait.measuring(), engine.phases("data"):
            batch = next(batches)
        engine.step(batch, rates)
        engine.data_wait.seconds()
        context.beat()
        if context.size > 1:
            engine.any_voted()

    return Workload(engine.description, step, engine.read_stats, engine.phases)


def quick_centres(settings: Settings, shard: Shard) -> Iterator[tuple[int, np.ndarray]]:
    """Repeat one block of initial centres, as drawing millions would outlast the benchmark."""
    width = settings.embedding_size * settings.sub_centres
    _, block = next(initial_centres(Shard(0, _DISTINCT_CENTRES), width, settings.seed))
    for piece in shard.pieces(len(block)):
        yield piece.start, block[: len(piece)]
