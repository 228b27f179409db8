"""Run each collective on known values under a time limit, on any engine.

NCCL connects ranks only when a collective first needs the route. A route that is blocked would
otherwise show as a first step that never ends, which looks like a long compilation.
"""

from collections.abc import Callable

import numpy as np

from oneflow_face.distributed.context import RankContext

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "broadcast")
# NCCL chooses its algorithm by size, and each algorithm has its own routes.
_CHECKED_BYTES = (1 << 10, 4 << 20)

RunCollective = Callable[[str, np.ndarray], tuple[np.ndarray, float]]
"""Run the named collective on a rank's vector, wait, and return the result and the seconds."""


def check_collectives(context: RankContext, run_collective: RunCollective) -> None:
    """All ranks call this together."""
    for size in _CHECKED_BYTES:
        for name in COLLECTIVES:
            time_collective(context, run_collective, name, size)


def time_collective(
    context: RankContext, run_collective: RunCollective, name: str, size: int
) -> float:
    """Check one collective on a vector of about `size` bytes, and return this rank's seconds."""
    piece = max(size // 4 // context.size, 1)
    whole, numbers = piece * context.size, np.arange(1, context.size + 1, dtype=np.float32)
    own = np.full(piece if name == "all-gather" else whole, numbers[context.rank])
    if name == "all-gather":
        expected = numbers.repeat(piece)
    else:
        value = numbers[0] if name == "broadcast" else numbers.sum()
        expected = np.full(piece if name == "reduce-scatter" else whole, value)
    with context.trying(f"a trial {name}"):
        found, seconds = run_collective(name, own)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise RuntimeError("it gave wrong values")
    return seconds
