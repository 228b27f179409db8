"""Each person's mean embedding, and how well each image fits its person.

Means are not scaled to length 1. The dot product of two is then the mean cosine between their
images, which does not grow with how many there are, so that one scale serves every comparison.
"""

import numpy as np

from oneflow_face.inference.search import TILE, Nearest, search
from oneflow_face.prepare.audit.store import Store
from oneflow_face.system.console import progress

_ROUNDS = 2


def means(store: Store, counted: np.ndarray) -> np.ndarray:
    """float32 (people, width), over the `counted` places. Zeros for a person with none."""
    result = np.empty((len(store.labels), store.width), np.float32)
    for run in store.runs():
        people = store.people[run]
        sums, counts = _sums(store.embeddings[run].astype(np.float32), people, counted[run])
        result[people[0] : people[-1] + 1] = sums / np.maximum(counts, 1)[:, None]
    return result


def fits(store: Store, counted: np.ndarray) -> np.ndarray:
    """Each counted image's mean cosine to the others in its person's core; NaN if there are none.

    The core is the half that agrees best, so that wrong images cannot pull the right ones down.
    """
    result = np.empty(len(store), np.float32)
    for run in store.runs():
        embeddings, usable = store.embeddings[run].astype(np.float32), counted[run]
        people = store.people[run] - store.people[run.start]
        ranks = np.arange(len(people)) - np.searchsorted(people, people)
        among_best = ranks < np.maximum((np.bincount(people, usable) + 1) // 2, 2)[people]
        core = usable.copy()
        for _ in range(_ROUNDS + 1):
            sums, counts = _sums(embeddings, people, core)
            others = counts[people] - core
            total = np.einsum("ij,ij->i", embeddings, sums[people]) - core
            result[run] = np.where(usable & (others > 0), total / np.maximum(others, 1), np.nan)
            core[np.lexsort((-result[run], ~usable, people))] = among_best
            core &= usable
    return result


def nearest(
    title: str, queries: np.ndarray, gallery: np.ndarray, k: int, own: np.ndarray | None = None
) -> Nearest:
    """An exact search, in which each query may not match its `own` row."""
    numbers = np.arange(len(gallery))

    def exclude(some: slice, rows: slice) -> np.ndarray:
        return np.asarray(own)[some, None] == numbers[rows]

    tiles = -(-len(queries) // TILE) * -(-len(gallery) // TILE)
    with progress(title, tiles) as advance:
        return search(
            queries, gallery, k, exclude=None if own is None else exclude, beat=lambda: advance(1)
        )


def _sums(
    embeddings: np.ndarray, people: np.ndarray, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(np.diff(people, prepend=-1)).tolist()
    weights, spans = counted.astype(np.float32), map(slice, starts, [*starts[1:], None])
    # Several times as fast as np.add.reduceat, which goes down the columns.
    sums = np.stack([weights[span] @ embeddings[span] for span in spans])
    return sums, np.add.reduceat(weights, starts)
