"""Exact nearest neighbours by dot product, in tiles, so that either side may be a file's map."""

from collections.abc import Callable

import numpy as np

Exclude = Callable[[slice, slice], np.ndarray]
"""Given a tile's queries and rows, a mask (queries, rows) of those that may not be matched."""

TILE = 2048


class Nearest:
    """For each query, the `k` best rows so far, best first. Of equal scores the lower row wins.

    Places that are not filled have the score -inf and the row -1.
    """

    def __init__(self, queries: int, k: int) -> None:
        self.scores = np.full((queries, k), -np.inf, np.float32)
        self.rows = np.full((queries, k), -1, np.int64)

    def add(self, tile: np.ndarray, first_query: int, first_row: int) -> None:
        """Take in scores (queries, rows). Each query must meet its rows in rising order."""
        k = self.scores.shape[1]
        least = self.scores[first_query : first_query + len(tile), -1:]
        # After the first few tiles, few scores beat those that are held.
        better = tile > least
        crowded = np.flatnonzero(np.count_nonzero(better, axis=1) > 4 * k)
        if len(crowded):
            some = tile[crowded]
            better[crowded] = some >= np.partition(some, -k, axis=1)[:, -k, None]
            better[crowded] &= some > -np.inf
        queries, rows = np.divmod(np.flatnonzero(better), tile.shape[1])
        self.merge(first_query + queries, first_row + rows, tile[queries, rows])

    def merge(self, queries: np.ndarray, rows: np.ndarray, scores: np.ndarray) -> None:
        """Take in single candidates, in any order."""
        k, touched = self.scores.shape[1], np.unique(queries)
        queries = np.concatenate([np.repeat(touched, k), queries])
        rows = np.concatenate([self.rows[touched].ravel(), rows])
        scores = np.concatenate([self.scores[touched].ravel(), scores])
        order = np.lexsort((rows, -scores, queries))
        best = order[np.searchsorted(queries[order], touched)[:, None] + np.arange(k)]
        self.scores[touched], self.rows[touched] = scores[best], rows[best]


def search(
    queries: np.ndarray,
    gallery: np.ndarray,
    k: int,
    *,
    exclude: Exclude | None = None,
    beat: Callable[[], object] | None = None,
) -> Nearest:
    """The `k` rows of `gallery` nearest each query. `beat` is called after every tile."""
    nearest = Nearest(len(queries), k)
    for first_row in range(0, len(gallery), TILE):
        rows = slice(first_row, min(first_row + TILE, len(gallery)))
        block = np.asarray(gallery[rows], np.float32)
        for first_query in range(0, len(queries), TILE):
            some = slice(first_query, min(first_query + TILE, len(queries)))
            tile = np.asarray(queries[some], np.float32) @ block.T
            if exclude:
                tile[exclude(some, rows)] = -np.inf
            nearest.add(tile, first_query, first_row)
            if beat:
                beat()
    return nearest
