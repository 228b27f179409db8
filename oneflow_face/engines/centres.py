"""First centres: a function of the seed and the class id, so that any rank count starts alike."""

from collections.abc import Iterator

import numpy as np

from oneflow_face.data.loader.shard import Shard
from oneflow_face.seeds import Purpose, generator

_BLOCK = 4096
CENTRE_STD = 0.01


def initial_centres(shard: Shard, width: int, seed: int) -> Iterator[tuple[int, np.ndarray]]:
    """The shard's centres in float32 blocks, each with its first class id."""
    for first in range(shard.start // _BLOCK * _BLOCK, shard.stop, _BLOCK):
        random = generator(seed, Purpose.CENTRES, first // _BLOCK)
        block = random.standard_normal((min(_BLOCK, shard.stop - first), width), np.float32)
        block *= np.float32(CENTRE_STD)
        start = max(first, shard.start)
        yield start, block[start - first :]
