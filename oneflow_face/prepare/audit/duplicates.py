"""Copies of a picture, found by sorting: no image is compared with more than a few hundred."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from oneflow_face.inference.embed import unit
from oneflow_face.prepare.audit.chains import chains
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.levels import SAMPLE, Level, thinned
from oneflow_face.prepare.audit.store import SIGNATURE_SIDE, Store
from oneflow_face.system.console import progress

_TILE = 128
_TABLES = 16
_SPARE_BITS = 5
_NEIGHBOURS = 4
_PAIRS_AT_ONCE = 1 << 15
_STRICTEST = 0.995
_ALMOST = 0.9999
_USUAL_LIKENESS = Level(0.7, 0.1)
_COARSEST = np.argsort(np.hypot(*np.indices((SIGNATURE_SIDE,) * 2)).ravel(), kind="stable")[1:65]


class Copies:
    """Groups of places that may show one picture. Without embeddings, only equal pixels count."""

    def __init__(
        self, store: Store, usable: np.ndarray, strangers: Level | None, threshold: float | None
    ) -> None:
        self._store, self._usable = store, usable
        self.threshold, self.sample = None, np.empty(0)
        links = [self._identical()]
        if strangers:
            # Two pictures can be laid out alike by chance, so the model must agree.
            self._least_cosine = strangers.towards(1, 0.6)
            earlier, likeness = self._best_of_own_person()
            self.sample = thinned(likeness)
            usual = Level.of(self.sample[self.sample < _STRICTEST], _USUAL_LIKENESS)
            # 0.95 where a person's pictures usually reach 0.7, as on the web; more in a studio.
            self.threshold = threshold or min(1 - (1 - max(usual.middle, 0.6)) ** 2 / 2, _STRICTEST)
            later = np.flatnonzero(likeness >= self.threshold)
            links += [self._confirmed(later, earlier[later]), *self._hashed_alike()]
        groups = defaultdict(list)
        for place, end in chains(np.unique(np.concatenate(links), axis=0).tolist()).items():
            groups[end].append(place)
        self._groups = [np.sort([end, *places]) for end, places in groups.items()]
        self._repeats = {
            copy: (kept, score)
            for group in self._groups
            for own in np.split(group, np.flatnonzero(np.diff(store.people[group])) + 1)
            for copy, kept, score in self._choose(own, np.zeros(len(own)))
        }

    def within_people(self) -> np.ndarray:
        """Which places repeat a picture under the same name, and so say nothing new of it."""
        repeats = np.zeros(len(self._store), bool)
        repeats[list(self._repeats)] = True
        return repeats

    def found(self, fits: np.ndarray, least_fit: float) -> tuple[Found, list[int]]:
        """The findings, and the places that they drop.

        Of a picture under several names, the copy that `fits` its name best stays. NaN stands for
        an image with nothing to fit. If the fits do not show whose picture it is, none is dropped.
        """
        copies = {}
        for group in self._groups:
            distinct = group[[place not in self._repeats for place in group.tolist()]]
            # A lone image is kept before a copy that is wrongly filed, and after a right one.
            merit = np.nan_to_num(fits[distinct], nan=least_fit)
            for copy, kept, score in self._choose(distinct, merit):
                sure = fits[kept] > least_fit or (np.isnan(fits[kept]) and fits[copy] <= least_fit)
                note = "under two names" if sure else "under two names, and either may be right"
                copies[copy] = self._finding(copy, kept, score, note, for_review=not sure)
        for copy, (kept, score) in self._repeats.items():
            copies[copy] = self._finding(copy, kept, score, "", for_review=False)
        findings = [copies[place] for place in sorted(copies)]
        dropped = [place for place, finding in copies.items() if not finding.for_review]
        return Found("duplicate", findings, self.threshold, self.sample), dropped

    def _finding(
        self, copy: int, kept: int, score: float, note: str, *, for_review: bool
    ) -> Finding:
        row, other = self._store.rows[[copy, kept]].tolist()
        return Finding(score, self._store.label(copy), row, other, note=note, for_review=for_review)

    def _choose(self, places: np.ndarray, merit: np.ndarray) -> Iterator[tuple[int, int, float]]:
        """(copy, original, score). A video's frames form a chain, whose ends are no copies."""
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
        """1 for equal pixels; else the signatures' correlation, or 0 if the faces differ."""
        store, scores = self._store, np.zeros(len(first))
        if self.threshold:
            one, other = (unit(store.signatures[side], np.float32) for side in (first, second))
            scores = np.minimum(np.einsum("ij,ij->i", one, other), _ALMOST)
            close = np.flatnonzero(scores >= self.threshold)
            one, other = (store.embeddings[side[close]] for side in (first, second))
            cosines = np.einsum("ij,ij->i", one.astype(np.float32), other.astype(np.float32))
            scores[close[cosines < self._least_cosine]] = 0
        return np.where(
            store.records["pixels"][first] == store.records["pixels"][second], 1, scores
        )

    def _confirmed(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        pairs = np.column_stack([first, second])
        parts = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
        return np.concatenate([part[self._scores(*part.T) >= self.threshold] for part in parts])

    def _identical(self) -> np.ndarray:
        places = np.flatnonzero(self._usable)
        return np.column_stack(_neighbours(places, self._store.records["pixels"][places], 1))

    def _best_of_own_person(self) -> tuple[np.ndarray, np.ndarray]:
        """For each place, the most alike of the 128 to 255 places of its person before it."""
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

    def _hashed_alike(self) -> Iterator[np.ndarray]:
        """A copy flips few of a picture's 64 bits, so some random choice will miss those."""
        signatures, places = self._store.signatures, np.flatnonzero(self._usable)
        middle = np.median(signatures[:: len(signatures) // SAMPLE + 1, _COARSEST], axis=0)
        bits = (signatures[run, _COARSEST] > middle.astype(np.int8) for run in self._store.runs())
        packed = np.concatenate([np.packbits(each.ravel()) for each in bits])
        codes, random = packed.view("<u8")[places], np.random.default_rng(0)
        with progress("Looking for copies", _TABLES) as advance:
            for _ in range(_TABLES):
                chosen = random.choice(64, len(places).bit_length() + _SPARE_BITS, replace=False)
                mask = np.uint64(sum(1 << bit for bit in chosen.tolist()))
                yield self._confirmed(*_neighbours(places, codes & mask, _NEIGHBOURS))
                advance(1)


def _neighbours(places: np.ndarray, keys: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of places that have one key, and lie at most `most` apart once sorted by it."""
    order = np.argsort(keys)
    keys, places = keys[order], places[order]
    found = {gap: np.flatnonzero(keys[gap:] == keys[:-gap]) for gap in range(1, most + 1)}
    first = places[np.concatenate(list(found.values()))]
    second = places[np.concatenate([at + gap for gap, at in found.items()])]
    return np.maximum(first, second), np.minimum(first, second)
