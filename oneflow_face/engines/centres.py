"""Initial centres depend only on the seed and the class id, so every rank count starts alike."""

from collections.abc import Iterator

import numpy as np

from oneflow_face.distributed.shard import Shard
from oneflow_face.seeds import Purpose, generator

_BLOCK = 4096
CENTRE_STD = 0.01


def initial_centres(
    shard: Shard, width: int, seed: int, std: float = CENTRE_STD
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the shard's centres in float32 blocks, each with its first class id.

    The first block has a normal distribution. The other blocks are uniform with the same standard
    deviation, which trains as well and is much quicker to draw.
    """
    for first in range(shard.start // _BLOCK * _BLOCK, shard.stop if shard else 0, _BLOCK):
        random = generator(seed, Purpose.CENTRES, first // _BLOCK)
        start, rows = max(first, shard.start), min(_BLOCK, shard.stop - first)
        if first == 0:
            values, factor = random.standard_normal(rows * width, np.float32), std
        else:
            values = random.bit_generator.random_raw(-(-rows * width // 4)).view(np.int16)
            factor = std * 3**0.5 / 2**15
        block = values[(start - first) * width : rows * width].astype(np.float32)
        block *= np.float32(factor)
        yield start, block.reshape(-1, width)
