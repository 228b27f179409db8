"""Exact top-k search by dot product. It works in tiles, so either side may be memory-mapped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from oneflow_face.inference.tile_device import HOST, DeviceArray, TileDevice

_CROWDED = 4
"""A query with more than this many times k candidates in a tile has them thinned on the device."""


@dataclass(frozen=True, eq=False)
class Pairs:
    """Single entries of the score matrix, each with its query and its gallery row."""

    queries: np.ndarray
    rows: np.ndarray
    scores: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Pairs":
        return Pairs(self.queries[which], self.rows[which], self.scores[which])


class Nearest:
    """The `k` best rows so far for each query, best first. Of equal scores the lower row wins.

    A place that is not filled has the score -inf and the row -1.
    """

    def __init__(self, queries: int, k: int) -> None:
        self.scores = np.full((queries, k), -np.inf, np.float32)
        self.rows = np.full((queries, k), -1, np.int64)

    def merge(self, candidates: Pairs) -> None:
        """Take in candidates, in any order."""
        k, touched = self.scores.shape[1], np.unique(candidates.queries)
        queries = np.concatenate([np.repeat(touched, k), candidates.queries])
        rows = np.concatenate([self.rows[touched].ravel(), candidates.rows])
        scores = np.concatenate([self.scores[touched].ravel(), candidates.scores])
        order = np.lexsort((rows, -scores, queries))
        best = order[np.searchsorted(queries[order], touched)[:, None] + np.arange(k)]
        self.scores[touched], self.rows[touched] = scores[best], rows[best]


class Search:
    """A search through a gallery that passes by in blocks. The result so far is `nearest`.

    With `people`, a query is never matched with a row of its own person. Such pairs go to `mates`.
    `advance` is told how many pairs each tile held.
    """

    def __init__(
        self,
        queries: np.ndarray,
        k: int,
        *,
        device: TileDevice = HOST,
        people: np.ndarray | None = None,
        mates: Callable[[Pairs], object] | None = None,
        advance: Callable[[int], object] = lambda pairs: None,
    ) -> None:
        self.nearest = Nearest(len(queries), k)
        self._queries, self._k, self._device = queries, k, device
        self._people, self._mates, self._advance = people, mates, advance

    def add(self, block: np.ndarray, rows: np.ndarray, people: np.ndarray | None = None) -> None:
        """Search `block`, whose entries have these `rows` and `people`. Rows should rise.

        An entry that is several times as wide as a query holds sub-centres, and the best counts.
        """
        device, width = self._device, self._queries.shape[1]
        for across in _spans(len(block), device.tile):
            entries = device.put(block[across]).reshape(len(rows[across]), -1, width)
            for down in _spans(len(self._queries), device.tile):
                queries = device.put(self._queries[down])
                products = (device.product(queries, entries[:, k]) for k in range(entries.shape[1]))
                tile = reduce(device.maximum, products)
                if self._people is not None and people is not None:
                    own = device.put(self._people[down])[:, None] == device.put(people[across])
                    if self._mates:
                        self._mates(self._pick(tile, own, down.start, rows[across]))
                    tile[own] = -np.inf
                better = self._candidates(tile, down)
                self.nearest.merge(self._pick(tile, better, down.start, rows[across]))
                self._advance(len(queries) * len(entries))

    def _candidates(self, tile: DeviceArray, down: slice) -> DeviceArray:
        """Mask a small superset of the tile's scores that can enter the top k."""
        device, k = self._device, self._k
        # After the first few tiles, few scores beat those that are held.
        better = tile > device.put(self.nearest.scores[down, -1:])
        crowded = device.flatnonzero(better.sum(1) > _CROWDED * k)
        if len(crowded):
            some = tile[crowded]
            least = device.kth_highest(some, k)
            high = some >= least
            if (high.sum(1) > _CROWDED * k).any():
                tied = some == least
                high &= ~tied | (tied.cumsum(1) <= k)
            better[crowded] = high
        return better

    def _pick(
        self, tile: DeviceArray, mask: DeviceArray, first_query: int, rows: np.ndarray
    ) -> Pairs:
        places = self._device.flatnonzero(mask)
        down, across = np.divmod(self._device.fetch(places), len(rows))
        return Pairs(first_query + down, rows[across], self._device.fetch(tile.take(places)))


def search(
    queries: np.ndarray,
    gallery: np.ndarray,
    k: int,
    *,
    device: TileDevice = HOST,
    people: tuple[np.ndarray, np.ndarray] | None = None,
    advance: Callable[[int], object] = lambda pairs: None,
) -> Nearest:
    """Find the `k` rows of `gallery` that are nearest to each query.

    `people` has a label for each query and for each row, and equal labels are never matched.
    """
    of_queries, of_rows = people or (None, None)
    running = Search(queries, k, device=device, people=of_queries, advance=advance)
    running.add(gallery, np.arange(len(gallery)), of_rows)
    return running.nearest


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
