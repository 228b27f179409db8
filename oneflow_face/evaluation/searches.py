"""1:N searches and their figures. The gallery passes by in blocks, and is never held.

A probe's mates are its person's entries in the gallery. Its rank is 1 plus the number of other
entries that score at least as high as its best mate, so that a tie is no success.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.distributed.group import Group
from oneflow_face.evaluation.features import Health, gather_rows
from oneflow_face.evaluation.stats import intervals, rates
from oneflow_face.evaluation.stats.intervals import Estimate
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.inference.search import Nearest, Pairs, Search
from oneflow_face.inference.tile_device import HOST, TileDevice

DEFAULT_FPIRS = (1e-2, 1e-1)
RANKS = (1, 5)
DEEPEST_RANK = 20

Block = tuple[np.ndarray, np.ndarray]
"""Rising rows of the set's images, and their unit features."""
Copies = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Which of these (probe's row, mate's row) are one and the same picture."""


@dataclass(frozen=True, eq=False)
class Searches:
    """An item for each search. Where there is no such entry, its row is -1 and its cosine -inf."""

    probes: np.ndarray
    mates: np.ndarray
    mate_cosines: np.ndarray
    impostors: np.ndarray
    """The best entry of another person."""
    impostor_cosines: np.ndarray
    ranks: np.ndarray
    """Any beyond `DEEPEST_RANK` is given as the one after it."""

    @property
    def enrolled(self) -> np.ndarray:
        return self.mates >= 0

    @classmethod
    def joined(cls, parts: Sequence["Searches"]) -> "Searches":
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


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
    """Small blocks joined until they have `least` rows, which makes their product efficient."""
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


@dataclass(frozen=True, eq=False)
class IdentificationScore:
    rate_names: ClassVar[tuple[str, str]] = ("fpir", "fnir")

    searches: Searches
    images: Images
    """Probes and gallery together, labelled by person."""
    gallery: int
    """How many entries were searched."""
    fpirs: Sequence[float]
    health: Health
    left_out: Sequence[str] = ()

    @cached_property
    def trials(self) -> Trials:
        """A probe with its mate, or with its best rival if it is not enrolled.

        A mate that is not first is missed at every threshold.
        """
        found, people = self.searches, self.images.labels[self.searches.probes]
        first = np.where(found.ranks == 1, found.mate_cosines, -np.inf)
        cosines = np.where(found.enrolled, first, found.impostor_cosines)
        rows = found.probes, np.where(found.enrolled, found.mates, found.impostors)
        return Trials.listed(cosines, found.enrolled, rows=rows, people=(people, people))

    @cached_property
    def notes(self) -> dict[str, str]:
        """Why a figure has no number."""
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
        return float(self.cmc()[0])

    def cmc(self) -> np.ndarray:
        """The share of enrolled probes found within rank 1, 2 and so on."""
        ranks = self.searches.ranks[self.searches.enrolled]
        return np.bincount(ranks, minlength=DEEPEST_RANK + 1).cumsum()[1:][:DEEPEST_RANK] / len(
            ranks
        )

    def estimates(self) -> dict[str, Estimate]:
        found = self.searches
        ranks, people = (
            found.ranks[found.enrolled],
            self.images.labels[found.probes[found.enrolled]],
        )
        estimates = {
            f"rank{rank}": intervals.mean(ranks <= rank, people)
            for rank in RANKS
            if f"rank{rank}" not in self.notes
        }
        return estimates | {
            _fnir(fpir): self.trials.tar_at(fpir).complement() for fpir in self._supported()
        }

    def summary(self) -> dict[str, float]:
        figures = {name: estimate.value for name, estimate in self.estimates().items()}
        return figures | self.health.summary()

    def details(self) -> dict[str, Any]:
        points = {fpir: self.trials.point_at(fpir) for fpir in self._supported()}
        return {
            **self.summary(),
            "probes": len(np.unique(self.searches.probes)),
            "gallery": self.gallery,
            "enrolled": int(self.searches.enrolled.sum()),
            "not_enrolled": int((~self.searches.enrolled).sum()),
            "cmc": self.cmc().tolist(),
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
