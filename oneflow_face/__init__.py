"""Distributed face-recognition training with a class-sharded Partial FC head."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oneflow_face.errors import JobError, UserError

if TYPE_CHECKING:
    from oneflow_face.api import FaceModel, load_model, train
    from oneflow_face.engines.torch.head.module import PartialFC

__version__ = "0.2.0"
__all__ = ["FaceModel", "JobError", "PartialFC", "UserError", "load_model", "train"]

# Imported on first use, so that the program starts quickly and OneFlow's ranks never load torch.
_HOMES = {
    "FaceModel": "oneflow_face.api",
    "load_model": "oneflow_face.api",
    "train": "oneflow_face.api",
    "PartialFC": "oneflow_face.engines.torch.head.module",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
