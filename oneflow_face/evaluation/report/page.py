"""One section for each set: its figures, curves, comparison, groups and worst pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.errors import UserError
from oneflow_face.evaluation.charts import cmc_chart, histogram_chart, roc_chart
from oneflow_face.evaluation.interface import PairScore, Result
from oneflow_face.evaluation.report.figures import Figure, figures, sizes, title
from oneflow_face.evaluation.searches import DEEPEST_RANK, IdentificationScore
from oneflow_face.evaluation.stats.intervals import show
from oneflow_face.evaluation.stats.trials import RATES
from oneflow_face.pages.charts import Chart
from oneflow_face.pages.page import THUMBNAIL, thumbnail, write_page

WORST = 10

Card = tuple[list[tuple[str | None, str]], str]
"""Pictures with their names, and a caption."""


def write_report(path: Path, model: str, results: Sequence[Result]) -> None:
    sections = [_section(result) for result in results]
    write_page(
        path, __package__, "page.html", model=model, sections=sections, show=show, title=title
    )


def _section(result: Result) -> dict[str, Any]:
    details, score = result.details, result.score
    facts, rows = sizes(details), figures(details)
    if details.get("step") is not None:
        facts.append(f"weights of step {details['step']:,}")
    if "gallery_model" in details:
        facts.append(f"enrolled by {details['gallery_model']}")
    return {
        "name": result.name,
        "facts": " · ".join(facts),
        "details": details,
        "tiles": [_tile(row) for row in rows if row.shown],
        "notes": {row.key: row.note for row in rows if row.note},
        "rates": getattr(score, "rate_names", RATES),
        "charts": _charts(result),
        "worst": _worst(score) if isinstance(score, PairScore) else {},
    }


def _tile(figure: Figure) -> tuple[str, str, str]:
    value, _, span = str(figure.shown).partition(" ")
    at = "" if figure.threshold is None else f", at cosine {figure.threshold:.3f}"
    return title(figure.key), value, (span.strip("()") or "no interval") + at


def _charts(result: Result) -> list[Chart]:
    score, details = result.score, result.details
    if not isinstance(score, PairScore):
        return []
    models: dict[str, Any] = {"": score}
    if result.against:
        models = {"this model": score, "the other": result.against}
    threshold = details.get("at_threshold", {}).get("threshold", details.get("threshold"))
    non_matches = score.trials.non_matches.count
    curves = {name: each.trials.roc() for name, each in models.items() if non_matches}
    if not isinstance(score, IdentificationScore):
        histograms = histogram_chart(score.trials, ("same", "different"), threshold)
        return [roc_chart(curves, non_matches), histograms]
    charts = [cmc_chart({name: each.cmc() for name, each in models.items()})]
    if curves:
        charts.append(roc_chart(curves, non_matches, "Found first (1 - FNIR)", "FPIR"))
    return [*charts, histogram_chart(score.trials, ("found first", "not enrolled"), threshold)]


def _worst(score: PairScore) -> dict[str, list[Card]]:
    def cards(first: np.ndarray, second: np.ndarray, cosines: np.ndarray) -> list[Card]:
        return [
            (_pictures(score.images, rows), f"cosine {cosine:.3f}")
            for *rows, cosine in zip(first, second, cosines, strict=True)
        ]

    false = cards(*score.trials.non_matches.hardest(WORST))
    if isinstance(score, IdentificationScore):
        return {
            "Hardest searches: the probe, its mate and the best other entry": _misses(score),
            "Not enrolled, highest cosines: the probe and the entry that it found": false,
        }
    return {
        "Same person, lowest cosines": cards(*score.trials.matches.hardest(WORST)),
        "Different people, highest cosines": false,
    }


def _misses(score: IdentificationScore) -> list[Card]:
    found, cards = score.searches, []
    enrolled = np.flatnonzero(found.enrolled)
    leads = found.mate_cosines[enrolled] - found.impostor_cosines[enrolled]
    for at in enrolled[np.argsort(leads, kind="stable")[:WORST]]:
        rank = found.ranks[at] if found.ranks[at] <= DEEPEST_RANK else f"over {DEEPEST_RANK}"
        caption = (
            f"rank {rank}: {found.mate_cosines[at]:.2f} against {found.impostor_cosines[at]:.2f}"
        )
        rows = [found.probes[at], found.mates[at], found.impostors[at]]
        cards.append((_pictures(score.images, rows), caption))
    return cards


def _pictures(images: Images, rows: Sequence[int]) -> list[tuple[str | None, str]]:
    pixels = np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8)

    def picture(row: int) -> str | None:
        try:
            images.load(row, pixels)
        except (UserError, OSError):
            return None  # Gone since it was scored, which should not cost the figures.
        return thumbnail(pixels)

    return [(picture(row), images.name(row)) for row in map(int, rows) if row >= 0]
