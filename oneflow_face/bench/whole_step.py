"""The step as `train` takes it, on any engine."""

from collections.abc import Iterator

from oneflow_face.bench.subject import Subject, quick_centres
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.batch import Batch
from oneflow_face.data.loader.shard import Shard
from oneflow_face.engines.interface import Engine, Rates
from oneflow_face.ranks.member import Member
from oneflow_face.training.meter import Meter

# Low enough that noise does not diverge without a warm-up. The rate costs no time.
LR = 1e-3


def whole_step(
    settings: Settings, engine: Engine, shard: Shard, batches: Iterator[Batch], member: Member
) -> Subject:
    for first, centres in quick_centres(settings, shard):
        engine.load_rows(first, {"centres": centres})
    meter, rates = Meter(settings, member), Rates(LR, LR)

    def step() -> None:
        with engine.phases("data"):
            batch = next(batches)
        engine.step(batch, rates)
        meter.confer(batch)

    return Subject(engine.description, step, engine.tally, engine.phases)
