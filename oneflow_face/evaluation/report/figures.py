"""A set's JSON as people read it, for both the terminal and the report."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oneflow_face.evaluation.stats.intervals import show

_COUNTS = ("images", "people", "templates", "pairs", "probes", "enrolled")
_FIRST = ("accuracy", "top1", "top5", "rank1", "rank5")
_POINTS = {"operating_points": "tar_at_far", "search_points": "fnir_at_fpir"}


@dataclass(frozen=True)
class Figure:
    key: str
    shown: str | None
    """The value and its interval, unless the set is too small for a value."""
    threshold: float | None
    note: str | None


def figures(details: Mapping[str, Any]) -> list[Figure]:
    points = {
        f"{figure}_{rate}": point
        for table, figure in _POINTS.items()
        for rate, point in details.get(table, {}).items()
    }
    intervals, chosen = details["intervals"], details.get("at_threshold", {})
    notes = {key: at["note"] for key, at in points.items() if "note" in at} | details["notes"]
    thresholds = {key: at.get("threshold") for key, at in points.items()}
    thresholds["eer"] = details.get("eer_threshold")
    thresholds |= dict.fromkeys(chosen, chosen.get("threshold"))
    return [
        Figure(
            key,
            show(details[key], intervals.get(key)) if key in details else None,
            thresholds.get(key),
            notes.get(key),
        )
        for key in dict.fromkeys([*_FIRST, *points, *intervals, *notes])
        if key in details or key in notes
    ]


def sizes(details: Mapping[str, Any]) -> list[str]:
    counts = [f"{details[key]:,} {key}" for key in _COUNTS if key in details]
    return counts + ([f"a gallery of {details['gallery']:,}"] if "gallery" in details else [])


def title(figure: str) -> str:
    """`tar_at_far_0.01` as TAR at FAR 0.01, and `rank1` as Rank-1."""
    words = re.sub(r"^(rank|top)(?=\d)", r"\1-", figure).replace("_", " ").capitalize()
    return re.sub(r"(?i)\b(tar|far|frr|fnir|fpir|eer|auc)\b", lambda word: word[0].upper(), words)
