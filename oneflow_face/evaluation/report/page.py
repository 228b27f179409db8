"""The page of `eval --report`. Each set has its figures, curves, groups and hardest pairs."""

from collections.abc import Sequence
from pathlib import Path

from oneflow_face.evaluation.report.pairs import PairSection, pair_section
from oneflow_face.evaluation.report.text import MIRRORED, explain_gate, other_views
from oneflow_face.evaluation.results import Measured, Result
from oneflow_face.evaluation.stats.figures import title
from oneflow_face.evaluation.stats.groups import worst_groups
from oneflow_face.evaluation.stats.intervals import show
from oneflow_face.pages.page import write_page

HARDEST = 10


def write_report(path: Path, model: str, results: Sequence[Result]) -> None:
    write_page(
        path,
        __package__,
        "page.html",
        model=model,
        sections=[(result, _pair_section(result)) for result in results],
        mirrored=MIRRORED,
        other_views=other_views,
        explain_gate=explain_gate,
        tiles=_tiles,
        worst_groups=worst_groups,
        show=show,
        title=title,
    )


def _pair_section(result: Result) -> PairSection | None:
    pairs = result.measured.score.scored_pairs
    other = result.against.theirs.score.scored_pairs if result.against else None
    return pair_section(pairs, HARDEST, other, result.measured.threshold) if pairs else None


def _tiles(measured: Measured) -> list[tuple[str, str, str]]:
    tiles = []
    for figure in measured.figures:
        if figure.shown:
            value, _, span = figure.shown.partition(" ")
            threshold = figure.threshold
            at = "" if threshold is None else f", at {measured.score.name_threshold(threshold)}"
            tiles.append((title(figure.key), value, (span.strip("()") or "no interval") + at))
    return tiles
