"""A set's result for the terminal. Rank 0 makes these tables, and the command prints them."""

from collections.abc import Iterator, Sequence
from typing import Any

from oneflow_face.evaluation.gate import Gate
from oneflow_face.evaluation.results import Comparison, Measured, Result
from oneflow_face.evaluation.stats.figures import Figure, title
from oneflow_face.evaluation.stats.groups import GroupErrors, worst_groups
from oneflow_face.evaluation.stats.intervals import show

MIRRORED = "with mirror images added, as by `embed --mirror --normalise`"
UNMIRRORED = "Cosines without mirror images, as by `compare` and `embed --normalise`"
DOT_PRODUCTS = "Dot products of raw embeddings, as `embed` and `load_model` give them by default"

Table = dict[str, Any]
"""The keyword arguments of the command line's `table`."""


def describe(result: Result) -> Iterator[Table]:
    measured, score = result.measured, result.measured.score
    has_intervals = any(each.estimate and each.estimate.margins for each in measured.figures)
    facts = {
        "Intervals": has_intervals and f"95%, from resampling {measured.resampled}",
        "Cosines": result.unmirrored and MIRRORED,
        "Embeddings": f"mean length {score.health.xnorm:.2f}, spread {score.health.spread:.3f}",
        "Weights": result.step is not None and f"step {result.step}",
        "Enrolled by": result.gallery_model,
        "Checksum": result.checksum,
    }
    yield _line(f"{result.name}: {', '.join(score.sizes())}", indent=0)
    yield {"rows": [*_rows(measured), *(row for row in facts.items() if row[1])], "indent": 2}
    if result.groups:
        yield _line(f"At cosine {measured.threshold:g}", indent=2)
        yield from _groups(result.groups)
    if result.against:
        yield from _comparison(result.against)
    for heading, block in other_views(result):
        yield _line(heading, indent=2)
        yield {"rows": _rows(block), "indent": 4}
    if result.gate:
        verdict, *reasons = explain_gate(result.gate, measured.score.names_people)
        yield _line(verdict, indent=2)
        yield {"rows": [[reason] for reason in reasons], "indent": 4}


def other_views(result: Result) -> list[tuple[str, Measured]]:
    """List the further ways in which the model was scored, each with its heading."""
    views = {UNMIRRORED: result.unmirrored, DOT_PRODUCTS: result.dot_products}
    return [(heading, block) for heading, block in views.items() if block]


def explain_gate(gate: Gate, names_people: bool) -> list[str]:
    """Return the gate's verdict, and then the sentences that support it."""
    verdict = {
        "pass": "passed: the interval shows that it is not worse by more than",
        "worse": "failed: it is worse by more than",
        "cannot tell": "failed: this set cannot tell whether it is worse by more than",
    }[gate.verdict]
    lines = [f"Gate {verdict} {gate.tolerance:g}"]
    if gate.difference is not None:
        shown = show(gate.difference, gate.interval, sign="+")
        lines.append(f"{title(gate.figure)} without mirror images differs by {shown}.")
    if gate.more_people:
        unit = "" if names_people else " The set names nobody, so each pair counts as a person."
        lines.append(f"About {gate.more_people:,} more people would decide it.{unit}")
    if gate.note:
        lines.append(f"{title(gate.figure)}: {gate.note}.")
    return lines


def _line(text: str, indent: int) -> Table:
    return {"rows": [[text]], "indent": indent}


def _rows(measured: Measured) -> list[tuple[str, str]]:
    rows = []
    for figure in measured.figures:
        threshold = figure.threshold
        at = None if threshold is None else f"at {measured.score.name_threshold(threshold)}"
        if figure.counts:
            at = f"{_counts(figure)} at cosine {figure.threshold:g}"
        rows.append((title(figure.key), ", ".join(filter(None, (figure.shown, at, figure.remark)))))
    return rows + measured.score.facts()


def _counts(rate: Figure) -> str:
    return " of ".join(f"{count:,}" for count in rate.counts or ())


def _groups(groups: Sequence[GroupErrors]) -> Iterator[Table]:
    accepts, rejects = groups[0].errors
    rows = [["group", "people", title(accepts.key), "accepted", title(rejects.key), "rejected"]]
    for group in groups:
        cells = [cell for rate in group.errors for cell in (rate.shown or "too few", _counts(rate))]
        people = "?" if group.people is None else f"{group.people:,}"
        rows.append([f"{group.column}: {group.name}", people, *cells])
    yield {"rows": rows, "right": [1, 3, 5], "indent": 4}
    for key, worst in worst_groups(groups).items():
        yield _line(f"The highest {title(key)} is that of {worst.column}: {worst.name}.", indent=4)


def _comparison(against: Comparison) -> Iterator[Table]:
    by = f", by {title(against.figure)}" if against.figure else ""
    yield _line(f"Against {against.model}: {against.verdict}{by}", indent=2)
    if rows := [
        (title(key), show(each["difference"], each["interval"], sign="+"), each["verdict"])
        for key, each in against.differences.items()
    ]:
        yield {"rows": rows, "indent": 4}
    if against.theirs.threshold is not None:
        yield _line(f"Its error rates are at cosine {against.theirs.threshold:g}.", indent=4)
