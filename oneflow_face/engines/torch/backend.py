"""The torch engine's record. OneFlow's ranks import this too, so only its functions load torch."""

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.backend import Backend, EngineChecks, Footprint
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec


def _open_engine(
    settings: Settings,
    spec: ModelSpec,
    context: RankContext,
    shard: Shard,
    _num_classes: int,
    teacher: Teacher | None,
) -> Engine:
    from oneflow_face.engines.torch.engine import TorchEngine

    return TorchEngine.open(settings, spec, context, shard, teacher)


def _open_checks(settings: Settings, context: RankContext) -> EngineChecks:
    try:
        from oneflow_face.engines.torch.checks import TorchChecks
    except ImportError as error:
        raise UserError(
            f"the ranks cannot import torch ({error}). Install it again, or check worker_python."
        ) from error
    return TorchChecks(settings, context)


def _resolve_device(settings: Settings, local_rank: int, local_size: int) -> Settings:
    if settings.device == "cuda":  # The plan may be for another machine.
        return settings
    from oneflow_face.engines.torch.device import (
        best_precision,
        choose_device,
        missing_for_graph_mode,
    )

    device = choose_device(settings.device, local_rank, local_size)
    return settings.changed(
        device=device.type,
        precision=best_precision(device) if settings.precision == "auto" else settings.precision,
        graph=settings.graph and not missing_for_graph_mode(device),
    )


def _footprint(spec: ModelSpec) -> Footprint | None:
    from oneflow_face.engines.torch.backbone.footprint import footprint

    return footprint(spec)


TORCH = Backend(
    open_engine=_open_engine,
    open_checks=_open_checks,
    resolve_device=_resolve_device,
    loads_torch=True,
    footprint=_footprint,
)
