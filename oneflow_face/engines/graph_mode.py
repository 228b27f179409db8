"""Which parts of the torch engine's step are compiled. The memory plan asks this too."""

from typing import Literal, get_args

from oneflow_face.config.settings import Settings

Part = Literal["backbone", "head", "optimiser"]
PARTS: frozenset[Part] = frozenset(get_args(Part))

_FIRST_WITH_BF16 = 8


def left_eager(settings: Settings, generation: int | None) -> frozenset[Part]:
    """Inductor passes over code with bf16 tensors on a GPU of that major compute capability."""
    if generation is None or generation >= _FIRST_WITH_BF16:
        return frozenset()
    if settings.precision == "bf16":
        return PARTS
    return frozenset(["head"] if settings.head_storage == "bf16" else [])
