"""Each collective, tried on known values under a time limit, on any engine.

NCCL connects ranks only when a collective first needs the route. A route that is blocked would
otherwise show as a first step that never ends, which looks like a long compilation.
"""

from collections.abc import Callable

import numpy as np

from oneflow_face.distributed.context import RankContext

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "broadcast")
# NCCL chooses its algorithm by size, and each algorithm has its own routes.
_TRIAL_BYTES = (1 << 10, 4 << 20)

Exchange = Callable[[str, np.ndarray], tuple[np.ndarray, float]]
"""Runs the named collective on a rank's vector to its end. Returns the result and the seconds."""


def try_collectives(context: RankContext, exchange: Exchange) -> None:
    """All ranks call this together."""
    for size in _TRIAL_BYTES:
        for name in COLLECTIVES:
            try_collective(context, exchange, name, size)


def try_collective(context: RankContext, exchange: Exchange, name: str, size: int) -> float:
    """This rank's seconds for a whole vector of about `size` bytes."""
    piece = max(size // 4 // context.size, 1)
    whole, numbers = piece * context.size, np.arange(1, context.size + 1, dtype=np.float32)
    own = np.full(piece if name == "all-gather" else whole, numbers[context.rank])
    if name == "all-gather":
        expected = numbers.repeat(piece)
    else:
        value = numbers[0] if name == "broadcast" else numbers.sum()
        expected = np.full(piece if name == "reduce-scatter" else whole, value)
    with context.trying(f"a trial {name}"):
        found, seconds = exchange(name, own)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise RuntimeError("it gave wrong values")
    return seconds
