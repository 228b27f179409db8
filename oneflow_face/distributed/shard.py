"""The class shard that a rank holds, and Partial FC's sampling of its centres for a step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oneflow_face.seeds import Purpose, generator

_SHUFFLED_CLASSES = 1 << 14  # Up to here, NumPy's shuffle and a sort take well under a millisecond.


@dataclass(frozen=True)
class Shard:
    """The class ids [start, stop). Row r of the shard is class start + r."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def pieces(self, rows: int) -> Iterator["Shard"]:
        """Cut the shard into ranges of at most `rows` classes."""
        for start in range(self.start, self.stop, rows):
            yield Shard(start, min(start + rows, self.stop))

    def split(self, at: int) -> tuple["Shard", "Shard"]:
        """Return the classes before id `at`, and the rest. Either may be empty."""
        at = min(max(at, self.start), self.stop)
        return Shard(self.start, at), Shard(at, self.stop)

    def budget(self, sample_rate: float) -> int:
        """Return how many rows a step uses, unless its positives alone are more."""
        return max(1, int(len(self) * sample_rate))


def shard_of(num_classes: int, rank: int, size: int) -> Shard:
    """Return a rank's shard. Shards differ by at most one class, and larger ones come first."""
    rows, spare = divmod(num_classes, size)
    start = rank * rows + min(rank, spare)
    return Shard(start, start + rows + (rank < spare))


def sample_rows(
    shard: Shard, labels: np.ndarray, sample_rate: float, seed: int, step: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """Sample as Partial FC does: every positive in the shard, then random negatives.

    Returns the rows in ascending order (None for all), and each label's place among them (-1 if
    another shard has it).
    """
    here = (labels >= shard.start) & (labels < shard.stop)
    label_rows = labels - shard.start
    if sample_rate >= 1:
        return None, np.where(here, label_rows, -1)
    positives = np.unique(label_rows[here])
    count = max(shard.budget(sample_rate) - len(positives), 0)
    random = generator(seed, Purpose.ROWS, step, shard.start)
    drawn = _ascending_sample(random, len(shard) - len(positives), count)
    # The k-th negative lies past every positive that has at most k negatives before it.
    places = np.searchsorted(drawn, positives - np.arange(len(positives)))
    drawn += np.repeat(np.arange(len(positives) + 1), np.diff(places, prepend=0, append=count))
    rows = np.insert(drawn, places, positives)
    return rows, np.where(here, np.searchsorted(rows, label_rows), -1)


def _ascending_sample(random: np.random.Generator, total: int, count: int) -> np.ndarray:
    """Draw `count` different numbers below `total`, uniformly, in time linear in `count`.

    If a coin is tossed for each number, the gaps between the winners are geometric and can be
    drawn directly. The coin gives a few too many, and these are dropped at random.
    """
    if total <= _SHUFFLED_CLASSES:
        return np.sort(random.choice(total, count, replace=False, shuffle=False))
    spare = 4 * math.isqrt(count) + 4
    chance = min((count + spare) / total, 1 - 1e-9)
    precision = np.float32 if chance > 2**-8 else np.float64  # Long gaps need more bits.
    while True:
        gaps = random.random(count + 2 * spare, precision)
        np.log(np.subtract(1, gaps, out=gaps), out=gaps)
        gaps *= 1 / math.log1p(-chance)
        gaps[1:] += 1
        winners = gaps.astype(np.int64)
        found = int(np.searchsorted(np.cumsum(winners, out=winners), total))
        if count <= found < len(winners):
            surplus = random.choice(found, found - count, replace=False, shuffle=False)
            return np.delete(winners[:found], surplus)
