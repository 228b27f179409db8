"""Which parts of the torch engine's step are compiled. The memory plan reads this too."""

from typing import Literal, get_args

from oneflow_face.config.settings import Settings

Part = Literal["backbone", "head", "optimiser"]
PARTS: frozenset[Part] = frozenset(get_args(Part))

_FIRST_WITH_BF16 = 8


def left_eager(settings: Settings, generation: int | None) -> frozenset[Part]:
    """Return the parts that cannot be compiled for a GPU of this major compute capability.

    Inductor does not compile code with bf16 tensors for a GPU that has no bf16 instructions.
    """
    if generation is None or generation >= _FIRST_WITH_BF16:
        return frozenset()
    if settings.precision == "bf16":
        return PARTS
    return frozenset(["head"] if settings.head_storage == "bf16" else [])
