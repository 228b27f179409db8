"""Each person's mean embedding, and how well each image fits its person.

Means are not scaled to length 1. The dot product of two is then the mean cosine between their
images, which does not grow with how many there are, so that one scale serves every comparison.
"""

import numpy as np
from scipy.sparse import csr_matrix

from oneflow_face.inference.search import Nearest, search
from oneflow_face.inference.tile_device import TileDevice
from oneflow_face.prepare.audit.store import Store
from oneflow_face.system.console import progress

_ROUNDS = 2


def means(store: Store, counted: np.ndarray) -> np.ndarray:
    """Average each person's `counted` embeddings, as float32 (people, width).

    A person with no counted image gets zeros.
    """
    result = np.empty((len(store.labels), store.width), np.float32)
    for chunk in store.chunks():
        people = store.people[chunk]
        sums, counts = _sums(store.embeddings[chunk].astype(np.float32), people, counted[chunk])
        result[people[0] : people[-1] + 1] = sums / np.maximum(counts, 1)[:, None]
    return result


def fits(store: Store, counted: np.ndarray) -> np.ndarray:
    """Return each counted image's mean cosine to the other images in its person's core.

    The core is the half of a person's images that agree best, so that wrong images cannot pull the
    right ones down. An image with no others gets NaN.
    """
    result = np.empty(len(store), np.float32)
    for chunk in store.chunks():
        people = store.people[chunk] - store.people[chunk.start]
        result[chunk] = _fits(store.embeddings[chunk].astype(np.float32), people, counted[chunk])
    return result


def undecided(store: Store, trusted: np.ndarray, misfit: np.ndarray, least_fit: float) -> list[int]:
    """List the people whose images have no majority that shows whom the name belongs to.

    Their `trusted` images agree with each other no more often than their `misfit` ones do. Two
    photos of two people are the plainest case.
    """

    def agreeing(person: int, mask: np.ndarray) -> int:
        places = store.places_of(person)
        if len(places := places[mask[places]]) < 2:
            return 0
        embeddings = store.embeddings[places].astype(np.float32)
        own = _fits(embeddings, np.zeros(len(places), int), np.ones(len(places), bool))
        return int(np.count_nonzero(own > least_fit))

    good, bad = (
        np.bincount(store.people[each], minlength=len(store.labels)) for each in (trusted, misfit)
    )
    doubtful = np.flatnonzero((bad > 0) & (bad >= good)).tolist()
    return [each for each in doubtful if agreeing(each, trusted) <= agreeing(each, misfit)]


def nearest(
    title: str,
    queries: np.ndarray,
    gallery: np.ndarray,
    *,
    device: TileDevice,
    k: int = 1,
    own: np.ndarray | None = None,
) -> Nearest:
    """Search `gallery` exactly, with a progress bar. A query never matches its `own` row."""
    people = None if own is None else (own, np.arange(len(gallery)))
    with progress(title, len(queries) * len(gallery)) as advance:
        return search(queries, gallery, k, device=device, people=people, advance=advance)


def _fits(embeddings: np.ndarray, people: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Compute `fits` for one chunk, whose `people` count up from 0 without gaps."""
    ranks = np.arange(len(people)) - np.searchsorted(people, people)
    among_best = ranks < np.maximum((np.bincount(people, usable) + 1) // 2, 2)[people]
    core = usable.copy()
    for _ in range(_ROUNDS + 1):
        sums, counts = _sums(embeddings, people, core)
        others = counts[people] - core
        total = np.einsum("ij,ij->i", embeddings, sums[people]) - core
        result = np.where(usable & (others > 0), total / np.maximum(others, 1), np.nan)
        core[np.lexsort((-result, ~usable, people))] = among_best
        core &= usable
    return result


def _sums(
    embeddings: np.ndarray, people: np.ndarray, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum and count each person's `counted` embeddings. `people` ascend without gaps."""
    owners = csr_matrix((counted, (people - people[0], np.arange(len(people)))), dtype=np.float32)
    return owners @ embeddings, owners @ np.ones(len(people), np.float32)
