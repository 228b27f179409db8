"""First centres: a function of the seed and the class id, so that any rank count starts alike."""

from collections.abc import Iterator

import numpy as np

from oneflow_face.distributed.shard import Shard
from oneflow_face.seeds import Purpose, generator

_BLOCK = 4096
CENTRE_STD = 0.01


def initial_centres(
    shard: Shard, width: int, seed: int, std: float = CENTRE_STD
) -> Iterator[tuple[int, np.ndarray]]:
    """The shard's centres in float32 blocks, each with its first class id.

    The first block is normal. The rest are uniform with the same spread, which serves as well
    and is drawn at the speed of memory.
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
