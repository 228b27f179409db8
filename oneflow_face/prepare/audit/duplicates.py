"""Find copies of a picture, without comparing any image with more than a few hundred others.

Candidates have equal pixels, lie close together under one name, or collide in a locality-sensitive
hash of their signatures.
"""

from collections.abc import Iterator

import numpy as np

from oneflow_face.inference.embed import unit
from oneflow_face.prepare.audit.components import component_labels
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.robust_stats import SAMPLE_SIZE, RobustStats, subsample
from oneflow_face.prepare.audit.store import FREQUENCIES, Store
from oneflow_face.system.console import progress

_TILE = 128
_TABLES = 16
_SPARE_BITS = 5
_NEIGHBOURS = 4
_PAIRS_AT_ONCE = 1 << 15
_STRICTEST = 0.995
_UNDER_ONE = 0.9999
_USUAL_LIKENESS = RobustStats(0.7, 0.1)
_LOWEST_FREQUENCIES = np.argsort(FREQUENCIES.ravel(), kind="stable")[1:65]
"""These 64 coefficients of a signature each give one bit of a picture's hash."""


class Copies:
    """Groups the images that may show one picture.

    `impostors` is None if there is no model. Only equal pixels count as a copy then.
    """

    def __init__(
        self,
        store: Store,
        usable: np.ndarray,
        impostors: RobustStats | None,
        threshold: float | None,
    ) -> None:
        self._store, self._usable = store, usable
        self.threshold, self.sample = None, np.empty(0)
        places = np.flatnonzero(usable)
        links = [_neighbours(places, store.records["pixels"][places], most=1)]
        if impostors:
            # Two pictures can be laid out alike by chance, so the model must agree.
            self._least_cosine = impostors.towards(1, 0.6)
            earlier, likeness = self._nearest_in_own_person()
            self.sample = subsample(likeness)
            usual = RobustStats.estimate(self.sample[self.sample < _STRICTEST], _USUAL_LIKENESS)
            # This is 0.95 on the web, where a person's pictures reach 0.7, and more in a studio.
            self.threshold = threshold or min(1 - (1 - max(usual.median, 0.6)) ** 2 / 2, _STRICTEST)
            later = np.flatnonzero(likeness >= self.threshold)
            links.append(self._confirmed(np.column_stack([later, earlier[later]])))
            links += self._hash_collisions(places)
        self._groups = _groups(np.concatenate(links))
        self._repeats = {
            copy: (kept, score)
            for group in self._groups
            for own in np.split(group, np.flatnonzero(np.diff(store.people[group])) + 1)
            for copy, kept, score in self._pick_originals(own, np.zeros(len(own)))
        }

    def within_people(self) -> np.ndarray:
        """Mask the places that repeat another picture of the same person."""
        repeats = np.zeros(len(self._store), bool)
        repeats[list(self._repeats)] = True
        return repeats

    def found(self, fits: np.ndarray, least_fit: float) -> tuple[Found, list[int]]:
        """Return the findings, and the places that they drop.

        Of a picture under several names, the copy that `fits` its name best stays. A fit is NaN if
        the person has no other image. If the fits do not show whose picture it is, no copy is
        dropped.
        """
        copies = {
            copy: self._finding(copy, kept, score) for copy, (kept, score) in self._repeats.items()
        }
        for group in self._groups:
            distinct = group[[place not in self._repeats for place in group.tolist()]]
            # A lone image is kept before a copy that is wrongly filed, and after a right one.
            merit = np.nan_to_num(fits[distinct], nan=least_fit)
            for copy, kept, score in self._pick_originals(distinct, merit):
                sure = fits[kept] > least_fit or (np.isnan(fits[kept]) and fits[copy] <= least_fit)
                note = "under two names" if sure else "under two names, and either may be right"
                copies[copy] = self._finding(copy, kept, score, note, for_review=not sure)
        findings = [copies[place] for place in sorted(copies)]
        dropped = [place for place, finding in copies.items() if not finding.for_review]
        return Found("duplicate", findings, self.threshold, self.sample), dropped

    def _finding(
        self, copy: int, kept: int, score: float, note: str = "", *, for_review: bool = False
    ) -> Finding:
        row, other = self._store.rows[[copy, kept]].tolist()
        return Finding(score, self._store.label(copy), row, other, note=note, for_review=for_review)

    def _pick_originals(
        self, places: np.ndarray, merit: np.ndarray
    ) -> Iterator[tuple[int, int, float]]:
        """Keep the images of highest `merit`, and yield (copy, original, score) for their copies.

        A group may keep several: a video's frames are all linked, but its first and last differ.
        """
        if len(places) < 2:
            return
        records = self._store.records[places]
        order = np.lexsort((-records["length"], -records["area"], -merit))
        places, pixels = places[order], records["pixels"][order]
        signatures, least = unit(self._store.signatures[places], np.float32), self.threshold or 1
        waiting = np.ones(len(places), bool)
        for at, kept in enumerate(places.tolist()[:-1]):
            if not waiting[at]:
                continue
            # One product rules out most of a long chain, before anything is read from the store.
            near = (signatures[at + 1 :] @ signatures[at] >= least) | (
                pixels[at + 1 :] == pixels[at]
            )
            near = at + 1 + np.flatnonzero(near & waiting[at + 1 :])
            scores = self._scores(places[near], np.full(len(near), kept))
            same = scores >= least
            waiting[near[same]] = False
            for copy, score in zip(places[near[same]].tolist(), scores[same].tolist(), strict=True):
                yield copy, kept, score

    def _scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Score pairs of places by the correlation of their signatures.

        Equal pixels score 1, and faces that the model tells apart score 0.
        """
        store, scores = self._store, np.zeros(len(first))
        if self.threshold:
            one, other = (unit(store.signatures[side], np.float32) for side in (first, second))
            scores = np.minimum(np.einsum("ij,ij->i", one, other), _UNDER_ONE)
            close = np.flatnonzero(scores >= self.threshold)
            one, other = (store.embeddings[side[close]] for side in (first, second))
            cosines = np.einsum("ij,ij->i", one.astype(np.float32), other.astype(np.float32))
            scores[close[cosines < self._least_cosine]] = 0
        return np.where(
            store.records["pixels"][first] == store.records["pixels"][second], 1, scores
        )

    def _confirmed(self, pairs: np.ndarray) -> np.ndarray:
        """Keep the pairs of places whose score reaches the threshold."""
        chunks = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
        return np.concatenate(
            [each[self._scores(each[:, 0], each[:, 1]) >= self.threshold] for each in chunks]
        )

    def _nearest_in_own_person(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each place the most alike earlier place of its person, and their correlation.

        The search goes back 128 to 255 places.
        """
        store = self._store
        earlier, likeness = np.empty(len(store), np.int64), np.empty(len(store), np.float32)
        for start in range(0, len(store), _TILE):
            first = max(start - _TILE, store.starts[store.people[start]])
            places = np.arange(first, min(start + _TILE, len(store)))
            signatures, new = unit(store.signatures[places], np.float32), slice(start - first, None)
            people, usable = store.people[places], self._usable[places]
            allowed = (people[new, None] == people) & (places[new, None] > places)
            allowed &= usable[new, None] & usable
            tile = np.where(allowed, signatures[new] @ signatures.T, -np.inf)
            earlier[places[new]], likeness[places[new]] = first + tile.argmax(1), tile.max(1)
        return earlier, likeness

    def _hash_collisions(self, places: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the pairs of copies that each hash table finds.

        Each table keys on a random subset of a picture's 64 bits. A copy flips only a few bits, so
        some table is likely to leave all of them out.
        """
        signatures = self._store.signatures
        median = np.median(
            signatures[:: len(signatures) // SAMPLE_SIZE + 1, _LOWEST_FREQUENCIES], axis=0
        )
        bits = (
            signatures[chunk, _LOWEST_FREQUENCIES] > median.astype(np.int8)
            for chunk in self._store.chunks()
        )
        packed = np.concatenate([np.packbits(each.ravel()) for each in bits])
        codes, random = packed.view("<u8")[places], np.random.default_rng(0)
        with progress("Looking for copies", _TABLES) as advance:
            for _ in range(_TABLES):
                chosen = random.choice(64, len(places).bit_length() + _SPARE_BITS, replace=False)
                mask = np.uint64(sum(1 << bit for bit in chosen.tolist()))
                yield self._confirmed(_neighbours(places, codes & mask, most=_NEIGHBOURS))
                advance(1)


def _neighbours(places: np.ndarray, keys: np.ndarray, most: int) -> np.ndarray:
    """Pair up the places that have equal keys and lie at most `most` apart when sorted by key."""
    order = np.argsort(keys)
    keys, places = keys[order], places[order]
    found = {gap: np.flatnonzero(keys[gap:] == keys[:-gap]) for gap in range(1, most + 1)}
    first = places[np.concatenate(list(found.values()))]
    second = places[np.concatenate([at + gap for gap, at in found.items()])]
    return np.column_stack([first, second])


def _groups(links: np.ndarray) -> list[np.ndarray]:
    """Split the places that `links` pairs up into connected groups, each in ascending order."""
    places, edges = np.unique(links, return_inverse=True)
    components = component_labels(edges.reshape(-1, 2), len(places))
    order = np.argsort(components, kind="stable")
    return np.split(places[order], np.flatnonzero(np.diff(components[order])) + 1)
