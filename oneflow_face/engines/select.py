"""The one place that knows which engines there are. A framework loads only once it is used."""

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import EngineSettings, HeadSettings, Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard, shard_of
from oneflow_face.engines.backend import Backend
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.engines.oneflow.backend import ONEFLOW
from oneflow_face.engines.torch.backend import TORCH
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec

BACKENDS = {"torch": TORCH, "oneflow": ONEFLOW}


def backend_for(settings: EngineSettings) -> Backend:
    return BACKENDS[settings.engine]


def check_engine(settings: Settings) -> None:
    """Refuse a backbone that cannot be built, and settings that the engine cannot honour."""
    spec_from_settings(settings)
    backend_for(settings).check_settings(settings)


def held_shard(settings: HeadSettings, num_classes: int, context: RankContext) -> Shard:
    """Return a rank's classes: its share of a split head, or all of a replicated one."""
    if not settings.model_parallel:
        return Shard(0, num_classes)
    if num_classes < context.size:
        raise UserError(
            f"{num_classes} classes cannot be split over {context.size} ranks. "
            "Use fewer ranks, or model_parallel=0."
        )
    return shard_of(num_classes, context.rank, context.size)


def open_engine(
    settings: Settings,
    spec: ModelSpec,
    context: RankContext,
    shard: Shard,
    num_classes: int,
    teacher: Teacher | None = None,
) -> Engine:
    """Open an engine with the seed's initial backbone. The caller loads the rows of the head."""
    return backend_for(settings).open_engine(settings, spec, context, shard, num_classes, teacher)
