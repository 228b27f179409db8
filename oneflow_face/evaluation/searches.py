"""1:N searches and their figures. The gallery passes by in blocks, and is never held.

A probe's mates are its person's entries in the gallery. Its rank is 1 plus the number of other
entries that score at least as high as its best mate, so that a tie is no success.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.distributed.group import Group
from oneflow_face.evaluation.arrays import gather_rows
from oneflow_face.evaluation.charts import cmc_chart, histogram_chart, roc_chart
from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.scored_pairs import Card, ScoredPairs
from oneflow_face.evaluation.stats import intervals, rates
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.inference.search import Nearest, Pairs, Search
from oneflow_face.inference.tile_device import HOST, TileDevice
from oneflow_face.pages.charts import Chart

DEFAULT_FPIRS = (1e-2, 1e-1)
RANKS = (1, 5)
DEEPEST_RANK = 20

Block = tuple[np.ndarray, np.ndarray]
"""Rising rows of the set's images, and their unit features."""
Copies = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the rows of probes and of their mates, and marks the pairs that are the same picture."""


@dataclass(frozen=True, eq=False)
class Searches:
    """Each array has an item for each search. A missing entry has row -1 and cosine -inf."""

    probes: np.ndarray
    mates: np.ndarray
    mate_cosines: np.ndarray
    impostors: np.ndarray
    """The best entry of another person."""
    impostor_cosines: np.ndarray
    ranks: np.ndarray
    """A rank beyond `DEEPEST_RANK` is given as `DEEPEST_RANK + 1`."""

    @property
    def enrolled(self) -> np.ndarray:
        return self.mates >= 0

    def cmc(self) -> np.ndarray:
        """Return the shares of enrolled probes that are found within rank 1, 2 and so on."""
        ranks = self.ranks[self.enrolled]
        return np.bincount(ranks, minlength=DEEPEST_RANK + 2)[1:-1].cumsum() / len(ranks)

    @classmethod
    def joined(cls, parts: Sequence["Searches"]) -> "Searches":
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in names})


def search_gallery(
    probes: Block,
    gallery: Iterable[Block],
    people: np.ndarray,
    group: Group,
    beat: Callable[[], None],
    *,
    copies: Copies | None = None,
    device: TileDevice = HOST,
) -> Searches:
    """Each rank gives all probes and its share of the gallery. Rank 0 gets the whole result.

    `people` has the person of every row. A mate that `copies` marks is passed over.
    """
    probe_rows, features = probes
    mates = Nearest(len(probe_rows), 1)

    def keep_best_mates(pairs: Pairs) -> None:
        mates.merge(pairs[~copies(probe_rows[pairs.queries], pairs.rows)] if copies else pairs)

    search = Search(
        features,
        DEEPEST_RANK,
        device=device,
        people=people[probe_rows],
        mates=keep_best_mates,
        advance=lambda pairs: beat(),
    )
    for rows, block in _joined(gallery, device.tile):
        search.add(block, rows, people[rows])
    impostors = search.nearest
    for nearest in (mates, impostors):
        _merge_ranks(nearest, group)
    return Searches(
        probes=probe_rows,
        mates=mates.rows[:, 0],
        mate_cosines=mates.scores[:, 0],
        impostors=impostors.rows[:, 0],
        impostor_cosines=impostors.scores[:, 0],
        ranks=1 + (impostors.scores >= mates.scores).sum(axis=1),
    )


def _joined(blocks: Iterable[Block], least: int) -> Iterator[Block]:
    """Join small blocks until they have `least` rows, which makes their product efficient."""
    waiting: list[Block] = []

    def flush() -> Block:
        rows, features = map(np.concatenate, zip(*waiting, strict=True))
        waiting.clear()
        return rows, features

    for block in blocks:
        waiting.append(block)
        if sum(len(rows) for rows, _ in waiting) >= least:
            yield flush()
    if waiting:
        yield flush()


def _merge_ranks(nearest: Nearest, group: Group) -> None:
    count, k = nearest.rows.shape
    rows, scores = gather_rows(group, nearest.rows), gather_rows(group, nearest.scores)
    queries = np.arange(count).repeat(k)
    for start in range(count, len(rows), count):
        theirs = slice(start, start + count)
        nearest.merge(Pairs(queries, rows[theirs].ravel(), scores[theirs].ravel()))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredSearches(ScoredPairs):
    """Each probe is paired with its best mate or, if it is not enrolled, with its best impostor."""

    rate_names = ("fpir", "fnir")
    grouped_sides = 1

    searches: Searches

    def charts(
        self, models: Mapping[str, "ScoredSearches"], threshold: float | None
    ) -> list[Chart]:
        charts = [cmc_chart({name: each.searches.cmc() for name, each in models.items()})]
        if impostors := self.trials.non_matches.count:
            curves = {name: each.trials.roc() for name, each in models.items()}
            charts.append(roc_chart(curves, impostors, "Found first (1 - FNIR)", "FPIR"))
        return [*charts, histogram_chart(self.trials, ("found first", "not enrolled"), threshold)]

    def hardest(self, count: int, *, same: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Every search gives its best mate and its best impostor, wherever it has them."""
        found = self.searches
        rows = found.mates if same else found.impostors
        cosines = found.mate_cosines if same else found.impostor_cosines
        order = np.argsort(cosines if same else -cosines, kind="stable")
        order = order[rows[order] >= 0]
        return found.probes[order[:count]], rows[order[:count]], cosines[order[:count]], len(order)

    def cards(self, count: int) -> dict[str, list[Card]]:
        found, misses = self.searches, list[Card]()
        enrolled = np.flatnonzero(found.enrolled)
        leads = found.mate_cosines[enrolled] - found.impostor_cosines[enrolled]
        for at in enrolled[np.argsort(leads, kind="stable")[:count]]:
            rank = found.ranks[at] if found.ranks[at] <= DEEPEST_RANK else f"over {DEEPEST_RANK}"
            cosines = f"{found.mate_cosines[at]:.2f} against {found.impostor_cosines[at]:.2f}"
            rows = found.probes[at], found.mates[at], found.impostors[at]
            misses.append((rows, f"rank {rank}: {cosines}"))
        return {
            "Hardest searches: the probe, its mate and the best other entry": misses,
            "Not enrolled, highest cosines: the probe and the entry that it found": self._cards(
                count, same=False
            ),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class IdentificationScore(Score):
    searches: Searches
    images: Images
    """The probes and the gallery together, labelled by person."""
    gallery: int
    """How many entries were searched."""
    fpirs: Sequence[float]

    @cached_property
    def scored_pairs(self) -> ScoredSearches:
        found, people = self.searches, self.images.labels[self.searches.probes]
        # A mate that is not first is missed at every threshold.
        first = np.where(found.ranks == 1, found.mate_cosines, -np.inf)
        cosines = np.where(found.enrolled, first, found.impostor_cosines)
        rows = found.probes, np.where(found.enrolled, found.mates, found.impostors)
        trials = Trials.listed(cosines, found.enrolled, rows=rows, people=(people, people))
        return ScoredSearches(trials, self.images, searches=found)

    @cached_property
    def notes(self) -> dict[str, str]:
        """For each figure that has no value, the reason."""
        notes = {
            f"rank{rank}": f"the gallery has only {self.gallery} entries"
            for rank in RANKS[1:]
            if self.gallery <= rank
        }
        impostors = int((~self.searches.enrolled).sum())
        for fpir in self.fpirs:
            if impostors < (needed := rates.pairs_needed(fpir)):
                notes[_fnir(fpir)] = (
                    f"{impostors:,} probes are of people who are not in the gallery, "
                    f"and this FPIR needs at least {needed:,}"
                )
        return notes

    @property
    def headline(self) -> float:
        return float(self.searches.cmc()[0])

    def figures(self) -> list[Figure]:
        found, trials = self.searches, self.scored_pairs.trials
        ranks, people = (
            found.ranks[found.enrolled],
            self.images.labels[found.probes[found.enrolled]],
        )
        figures = [Figure(f"rank{rank}", intervals.mean(ranks <= rank, people)) for rank in RANKS]
        figures += [
            Figure(_fnir(fpir), trials.tar_at(fpir).complement(), trials.point_at(fpir).threshold)
            for fpir in self._supported()
        ]
        missing = [Figure(key, note=note) for key, note in self.notes.items()]
        return [figure for figure in figures if figure.key not in self.notes] + missing

    def summary(self) -> dict[str, float]:
        values = {each.key: each.estimate.value for each in self.figures() if each.estimate}
        return values | self.health.summary()

    def sizes(self) -> list[str]:
        return [
            f"{len(np.unique(self.searches.probes)):,} probes",
            f"{self.searches.enrolled.sum():,} enrolled",
            f"a gallery of {self.gallery:,}",
        ]

    def details(self) -> dict[str, Any]:
        points = {fpir: self.scored_pairs.trials.point_at(fpir) for fpir in self._supported()}
        return {
            **self.summary(),
            "probes": len(np.unique(self.searches.probes)),
            "gallery": self.gallery,
            "enrolled": int(self.searches.enrolled.sum()),
            "not_enrolled": int((~self.searches.enrolled).sum()),
            "cmc": self.searches.cmc().tolist(),
            "search_points": {
                f"{fpir:g}": {"fnir": 1 - at.tar, "fpir": at.far, "threshold": at.threshold}
                for fpir, at in points.items()
            },
            "notes": self.notes,
            "left_out": list(self.left_out),
        }

    def __str__(self) -> str:
        return f"rank-1 {self.headline:.4f}, in a gallery of {self.gallery:,}"

    def _supported(self) -> list[float]:
        return [fpir for fpir in self.fpirs if _fnir(fpir) not in self.notes]


def _fnir(fpir: float) -> str:
    return f"fnir_at_fpir_{fpir:g}"
