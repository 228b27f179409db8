"""ROC curves as a picture."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from oneflow_face.evaluation.stats.rates import area_under
from oneflow_face.system import atomic


def plot_roc(path: Path, curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Draw each named (FAR, TAR) curve, with FAR on a logarithmic axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    lowest = min(0.01, *(far[far > 0][0] for far, _ in curves.values()))
    # Sampling evenly along the axis keeps a curve of millions of corners small.
    grid = np.geomspace(lowest, 1, 2000)
    lines = [axes.plot(grid, np.interp(grid, far, tar))[0] for far, tar in curves.values()]
    labels = [f"{name} (AUC {area_under(*curve):.4f})" for name, curve in curves.items()]
    for text in axes.legend(lines, labels, loc="lower right").get_texts():
        text.set_parse_math(False)
    axes.set(xscale="log", xlim=(lowest, 1), xlabel="False accept rate", ylabel="True accept rate")
    axes.grid(alpha=0.3)
    with atomic.replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower())
