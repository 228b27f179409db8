"""The OneFlow engine's record."""

from oneflow_face.config.settings import Settings
from oneflow_face.engines.backend import Backend
from oneflow_face.engines.oneflow.checks import OneFlowChecks
from oneflow_face.engines.oneflow.engine import OneFlowEngine
from oneflow_face.engines.oneflow.support import check_settings
from oneflow_face.system.gpus import gpu_memory


def _resolve_device(settings: Settings, local_rank: int, _local_size: int) -> Settings:
    if settings.device != "auto":
        return settings
    return settings.changed(device="cuda" if gpu_memory(local_rank) else "cpu")


ONEFLOW = Backend(
    open_engine=OneFlowEngine,
    open_checks=OneFlowChecks,
    resolve_device=_resolve_device,
    loads_torch=False,
    check_settings=check_settings,
    python_variable="ONEFLOW_FACE_ONEFLOW_PYTHON",
)
