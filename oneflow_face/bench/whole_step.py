"""The step as `train` takes it, on any engine."""

from collections.abc import Iterator

from oneflow_face.bench.subject import Workload, quick_centres
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.batch import Batch
from oneflow_face.data.loader.shard import Shard
from oneflow_face.engines.interface import Engine, Rates
from oneflow_face.ranks.context import RankContext
from oneflow_face.training.meter import Meter

# Low enough that noise does not diverge without a warm-up. The rate costs no time.
LR = 1e-3


def whole_step(
    settings: Settings, engine: Engine, shard: Shard, batches: Iterator[Batch], context: RankContext
) -> Workload:
    for first, centres in quick_centres(settings, shard):
        engine.load_rows(first, {"centres": centres})
    meter, rates = Meter(settings, context), Rates(LR, LR)

    def step() -> None:
        with engine.phases("data"):
            batch = next(batches)
        engine.step(batch, rates)
        meter.finish_step(batch)

    return Workload(engine.description, step, engine.read_stats, engine.phases)
