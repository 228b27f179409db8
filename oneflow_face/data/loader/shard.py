"""Which classes a rank holds, and which of them a step uses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oneflow_face.seeds import Purpose, generator


@dataclass(frozen=True)
class Shard:
    """The class ids [start, stop). Row r of the shard is class start + r."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def pieces(self, rows: int) -> Iterator["Shard"]:
        """The shard in ranges of at most `rows` classes."""
        for start in range(self.start, self.stop, rows):
            yield Shard(start, min(start + rows, self.stop))

    def budget(self, sample_rate: float) -> int:
        """The rows that a step uses, unless its positives alone are more."""
        return max(1, int(len(self) * sample_rate))


def shard_of(num_classes: int, rank: int, size: int) -> Shard:
    """Shards differ by at most one class, and the larger ones come first."""
    rows, spare = divmod(num_classes, size)
    start = rank * rows + min(rank, spare)
    return Shard(start, start + rows + (rank < spare))


def sample_rows(
    shard: Shard, labels: np.ndarray, sample_rate: float, seed: int, step: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """Partial FC: every positive in the shard, then random negatives up to the budget.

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
    drawn = np.sort(random.choice(len(shard) - len(positives), count, replace=False, shuffle=False))
    # The k-th negative lies past every positive that has at most k negatives before it.
    negatives = drawn + np.searchsorted(positives - np.arange(len(positives)), drawn, side="right")
    rows = np.insert(negatives, np.searchsorted(negatives, positives), positives)
    return rows, np.where(here, np.searchsorted(rows, label_rows), -1)
