"""The ROC curves that `eval --plot` draws."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oneflow_face.evaluation.results import Result
from oneflow_face.evaluation.stats.rates import area_under
from oneflow_face.system import atomic


def plot_roc(path: Path, results: Sequence[Result]) -> None:
    """Draw a curve for each set and model, with the FAR on a logarithmic axis."""
    from matplotlib.figure import Figure

    curves: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for result in results:
        models = {result.name: result.measured}
        if result.against:
            models[f"{result.name}, {result.against.model}"] = result.against.theirs
        curves |= {
            name: pairs.trials.roc()
            for name, measured in models.items()
            if (pairs := measured.score.scored_pairs)
        }
    figure = Figure(figsize=(6.4, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    lowest = min(0.01, *(far[far > 0][0] for far, _ in curves.values()))
    # Sampling evenly along the axis keeps a curve of millions of corners small.
    grid = np.geomspace(lowest, 1, 2000)
    lines = [axes.plot(grid, np.interp(grid, far, tar))[0] for far, tar in curves.values()]
    labels = [f"{name} (AUC {area_under(far, tar):.4f})" for name, (far, tar) in curves.items()]
    for text in axes.legend(lines, labels, loc="lower right").get_texts():
        text.set_parse_math(False)
    axes.set(xscale="log", xlim=(lowest, 1), xlabel="False accept rate", ylabel="True accept rate")
    axes.grid(alpha=0.3)
    with atomic.replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower())
