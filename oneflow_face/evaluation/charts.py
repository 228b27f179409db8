"""The charts of an evaluation."""

from collections.abc import Mapping

import numpy as np

from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.pages.charts import Axis, Chart, Trace, axis_over, outline, percent, rate_axis

_ROC_POINTS = 200
_BINS = 50


def roc_chart(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    non_matches: int,
    title: str = "ROC",
    x_name: str = "false accepts",
) -> Chart:
    """Draw each named (FAR, TAR) curve, from the power of ten below one false accept."""
    x = rate_axis(1 / non_matches)
    exponents = np.linspace(x.low, 0, _ROC_POINTS)
    # The last step would accept everything, even a search that found the wrong person.
    rates = np.minimum(10**exponents, 1 - 1e-12)
    traces = []
    for name, (far, tar) in curves.items():
        accepted = tar[np.searchsorted(far, rates, side="right") - 1]
        points = list(zip(exponents, accepted, strict=True))
        traces.append(Trace(points, name, filled=len(curves) == 1))
    return Chart(title, traces, x, _up_to_all(traces), x_name)


def cmc_chart(curves: Mapping[str, np.ndarray]) -> Chart:
    traces = [Trace(list(enumerate(cmc, 1)), name, dots=True) for name, cmc in curves.items()]
    deepest = len(traces[0].points)
    x = Axis(1, deepest, [1, *range(5, deepest + 1, 5)])
    return Chart("CMC", traces, x, _up_to_all(traces), "rank")


def histogram_chart(trials: Trials, names: tuple[str, str], threshold: float | None) -> Chart:
    """Draw shares, not counts, as non-matches may outnumber the matches a million times."""
    kinds = dict(zip(names, (trials.matches, trials.non_matches), strict=True))
    lowest = [kind.values[kind.values >= -1.001].min(initial=0.95) for kind in kinds.values()]
    x = axis_over(max(min([*lowest, 1 if threshold is None else threshold]), -1), 1)
    edges = np.linspace(x.low, x.high, _BINS + 1)
    # Rounding may take a cosine just past 1.
    wider = np.concatenate([[-1.001], edges[1:-1], [1.001]])
    traces = [
        outline(kind.histogram(wider) / kind.count, edges, name)
        for name, kind in kinds.items()
        if kind.count
    ]
    y = axis_over(0, max(0.01, *(share for trace in traces for _, share in trace.points)), percent)
    mark = None if threshold is None else (threshold, "threshold")
    return Chart("Scores", traces, x, y, "cosine", mark)


def _up_to_all(traces: list[Trace]) -> Axis:
    return axis_over(min(0.99, *(trace.points[0][1] for trace in traces)), 1, percent)
