"""Which image stands at each position of a run. Epochs form one stream.

An epoch's shuffle is computed, not stored: it costs no memory, and no pause between epochs.
"""

from dataclasses import dataclass

import numpy as np

from oneflow_face.data.loader.draw import WeightedDraw
from oneflow_face.seeds import Purpose, key, mix, uniform

_ROUNDS = 6
WINDOW_RUNS = 256
"""How many runs of neighbouring images are in use at a time. A batch mixes all of them."""


def permute(values: np.ndarray, count: int, order_key: int) -> np.ndarray:
    """Send values in [0, count) through the permutation of [0, count) that `order_key` picks.

    A Feistel network permutes the next even power of two; results past `count` go round again.
    """
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = mix(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(order_key))
    result = values.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (mix(right ^ round_key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)


@dataclass(frozen=True)
class SampleOrder:
    count: int
    seed: int
    shuffle: bool = True
    run: int = 1
    """How many neighbouring images are used at about the same time, so one read serves them."""
    draw: WeightedDraw | None = None
    """If this is None, an epoch has each image once."""

    def images(self, start: int, stop: int) -> np.ndarray:
        """Return the image numbers at positions [start, stop)."""
        epochs, places = np.divmod(np.arange(start, stop), self.count)
        if self.shuffle:
            for epoch in range(start // self.count, (stop - 1) // self.count + 1):
                chosen = epochs == epoch
                places[chosen] = self._shuffled(places[chosen], epoch)
        if self.draw:
            offsets = uniform(self.seed, Purpose.DRAW, epochs, 1)[:, 0]
            return self.draw.images_at((places + offsets) / self.count)
        return places

    def _shuffled(self, places: np.ndarray, epoch: int) -> np.ndarray:
        order_key = key(self.seed, Purpose.ORDER, epoch)
        if self.run == 1:
            return permute(places, self.count, order_key)
        # Shuffle within each window, then swap whole runs about. A last short run stays last.
        width = self.run * WINDOW_RUNS
        windows, slots = np.divmod(places, width)
        for window in np.unique(windows).tolist():
            chosen = windows == window
            size = min(width, self.count - window * width)
            window_key = key(self.seed, Purpose.ORDER, epoch, window + 1)
            slots[chosen] = permute(slots[chosen], size, window_key)
        runs, within = np.divmod(windows * width + slots, self.run)
        whole = runs < self.count // self.run
        runs[whole] = permute(runs[whole], self.count // self.run, order_key)
        return runs * self.run + within
