"""From a set's scores to its JSON, and from those to the files that `eval` writes."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.formats.dataset_folder import write_table
from oneflow_face.evaluation.interface import PairScore, Result, Score
from oneflow_face.evaluation.report.page import write_report
from oneflow_face.evaluation.report.plot import plot_roc
from oneflow_face.evaluation.request import Request
from oneflow_face.evaluation.searches import IdentificationScore
from oneflow_face.evaluation.stats.groups import Groups
from oneflow_face.evaluation.stats.intervals import TOO_FEW, Estimate, compare
from oneflow_face.evaluation.stats.trials import RATES
from oneflow_face.system import atomic

log = logging.getLogger(__name__)

MOST_PAIRS = 100_000
"""Of each kind and set, in `--scores`."""


def make_result(
    name: str,
    score: Score,
    other: Score | None,
    request: Request,
    groups: Groups | None,
    facts: Mapping[str, Any],
) -> Result:
    details, estimates = {**score.details(), **facts}, _estimates(score, request.threshold)
    notes = dict(details.get("notes", {}))
    nameless = isinstance(score, PairScore) and not score.trials.names_people
    if isinstance(score, PairScore) and request.threshold is not None:
        names = getattr(score, "rate_names", RATES)
        counts, rates = score.trials.errors_at(request.threshold, names)
        values = {key: rate and rate.value for key, rate in rates.items()}
        details |= {key: value for key, value in values.items() if value is not None}
        details["at_threshold"] = {"threshold": request.threshold, **values, **counts}
        notes |= {key: TOO_FEW for key, rate in rates.items() if not rate}
        if groups:
            details |= groups.of_listed(score.trials, request.threshold, names)
    intervals = {key: estimate.interval() for key, estimate in estimates.items()}
    details["intervals"] = {key: list(ends) for key, ends in intervals.items() if ends}
    details["resampled"] = "pairs" if nameless else "people"
    details["notes"] = notes | {
        key: f"no interval, as there are {TOO_FEW}" for key, ends in intervals.items() if not ends
    }
    if request.gallery_model:
        details["gallery_model"] = request.gallery_model
    if other:
        theirs = _estimates(other, request.other_threshold)
        figures = {
            key: compare(key, estimates[key], theirs[key]) for key in estimates if key in theirs
        }
        first = next(iter(figures), None)
        verdict = figures[first]["verdict"] if first else "cannot tell"
        details["against"] = {
            "model": request.against,
            "threshold": request.other_threshold,
            "figure": first,
            "verdict": verdict,
            "figures": figures,
        }
    return Result(name, score, details, other)


def _estimates(score: Score, threshold: float | None) -> dict[str, Estimate]:
    if threshold is None or not isinstance(score, PairScore):
        return score.estimates()
    rates = score.trials.errors_at(threshold, getattr(score, "rate_names", RATES))[1]
    return score.estimates() | {key: rate for key, rate in rates.items() if rate}


def write_outputs(request: Request, results: Sequence[Result]) -> None:
    if request.plot:
        curves = {
            f"{result.name}{suffix}": score.roc()
            for result in results
            for suffix, score in (("", result.score), (f", {request.against}", result.against))
            if score and hasattr(score, "roc")
        }
        plot_roc(Path(request.plot), curves)
    if request.scores:
        rows = (row for result in results for row in _named_pairs(result))
        with atomic.replacing(Path(request.scores)) as temporary:
            write_table(temporary, ("set", "first", "second", "same", "cosine"), rows)
    if request.report:
        write_report(Path(request.report), request.model, results)
    for name in filter(None, (request.plot, request.scores, request.report)):
        log.info("Wrote %s", name)


def _named_pairs(result: Result) -> Iterator[tuple[str, str, str, int, float]]:
    """Matches and then non-matches, each with the hardest first."""
    score = result.score
    if not isinstance(score, PairScore):
        return
    for same, words in ((1, "matching"), (0, "non-matching")):
        first, second, cosines, count = _hardest(score, same)
        if count > len(cosines):
            log.info(
                f"{result.name}: writing the hardest {len(cosines):,} of {count:,} {words} pairs."
            )
        # In order of their rows, names are quick to read from a dataset.
        names = {row: score.images.name(row) for row in np.union1d(first, second).tolist()}
        for one, other, cosine in zip(
            first.tolist(), second.tolist(), cosines.tolist(), strict=True
        ):
            yield result.name, names[one], names[other], same, round(cosine, 7)


def _hardest(score: PairScore, same: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Rows and cosines, and how many pairs there are. A search gives its best of each kind."""
    if not isinstance(score, IdentificationScore):
        kind = score.trials.matches if same else score.trials.non_matches
        return *kind.hardest(MOST_PAIRS), kind.count
    found = score.searches
    rows, cosines = (
        (found.mates, found.mate_cosines) if same else (found.impostors, found.impostor_cosines)
    )
    order = np.argsort(cosines if same else -cosines, kind="stable")
    order = order[rows[order] >= 0]
    kept = order[:MOST_PAIRS]
    return found.probes[kept], rows[kept], cosines[kept], len(order)
