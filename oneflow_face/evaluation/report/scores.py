"""The table that `eval --scores` writes."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.dataset_folder import write_table
from oneflow_face.evaluation.results import Result
from oneflow_face.system import atomic

log = logging.getLogger(__name__)

MOST_PAIRS = 100_000
"""The table has at most this many matches of each set, and as many non-matches."""


def write_scores(path: Path, results: Sequence[Result]) -> None:
    rows = (row for result in results for row in _named_pairs(result))
    with atomic.replacing(path) as temporary:
        write_table(temporary, ("set", "first", "second", "same", "cosine"), rows)


def _named_pairs(result: Result) -> Iterator[tuple[str, str, str, int, float]]:
    """Yield the matches and then the non-matches, each with the hardest first."""
    if not (pairs := result.measured.score.scored_pairs):
        return
    for same, words in ((True, "matching"), (False, "non-matching")):
        first, second, cosines, count = pairs.hardest(MOST_PAIRS, same=same)
        if count > len(cosines):
            log.info(
                f"{result.name}: writing the hardest {len(cosines):,} of {count:,} {words} pairs."
            )
        # A dataset's names are quick to read in the order of their rows.
        names = {row: pairs.images.name(row) for row in np.union1d(first, second).tolist()}
        for one, other, cosine in zip(
            first.tolist(), second.tolist(), cosines.tolist(), strict=True
        ):
            yield result.name, names[one], names[other], int(same), round(cosine, 7)
