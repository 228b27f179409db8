"""How the head's rows are cut into tiles. The memory plan needs this without a framework."""

import math
from dataclasses import dataclass

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.shard import Shard

_ROW_MULTIPLE = 64
# A CPU wants a tile's arrays in its cache. A GPU wants few launches, each with enough work.
_MOST_VALUES = {"cpu": 1 << 20, "cuda": 1 << 25}
# More rows than this could overflow fp16 in a sum of exponentials.
_MOST_ROWS = 1 << 15
_KEPT_BYTES = {"cpu": 128 << 20, "cuda": 1 << 30}


@dataclass(frozen=True)
class Tiling:
    rows: int
    """The classes in one tile."""
    kept: int
    """So many tiles keep their exponentials between the passes. The others recompute them."""


def tiling(budget: int, global_batch: int, width: int, device: str, value_bytes: int) -> Tiling:
    """Choose equal tiles that cover `budget` rows with little padding."""
    kind = "cuda" if device == "cuda" else "cpu"
    most = min(max(_MOST_VALUES[kind] // max(width, global_batch), 256), _MOST_ROWS)
    count = math.ceil(budget / most)
    rows = math.ceil(budget / count / _ROW_MULTIPLE) * _ROW_MULTIPLE
    return Tiling(rows, _KEPT_BYTES[kind] // (rows * global_batch * value_bytes))


def tiling_for(
    settings: Settings, shard: Shard, ranks: int, device: str, value_bytes: int
) -> Tiling:
    batch, each = settings.rank_batch * ranks, settings.sub_centres
    # Whatever the rate, a shard gets about one rank's batch of positives.
    budget = max(shard.budget(settings.sample_rate), min(settings.rank_batch, len(shard)))
    return tiling(budget, batch * each, settings.embedding_size * each, device, value_bytes)
