"""Keeps `report.html` up to date, at a bounded share of the run's time."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Mapping

from oneflow_face.config.settings import Settings
from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.report.pairs import PairSection, pair_section
from oneflow_face.evaluation.stats.health import COLLAPSED_BELOW
from oneflow_face.pages.charts import Chart, Trace, axis_over, percent
from oneflow_face.pages.page import write_page
from oneflow_face.training.reporting import metrics
from oneflow_face.training.reporting.interface import Outcome, Progress, Reporter, Run
from oneflow_face.training.reporting.redact import public_settings
from oneflow_face.training.reporting.report.curve import Curve
from oneflow_face.weights.run_files import REPORT

LEAST_SECONDS_BETWEEN = 10.0
MOST_SHARE_OF_TIME = 0.002
HARDEST = 3
# Key in the metrics: its title, and how its latest value is written.
_FIGURES = {
    "loss": ("Loss", "{:.3f}"),
    "accuracy": ("Training accuracy", "{:.1%}"),
    "grad_norm": ("Gradient norm", "{:.3g}"),
    "teacher_loss": ("Distance to the teacher", "{:.3f}"),
    "lr": ("Learning rate", "{:.3g}"),
    "images_per_s": ("Images per second", "{:,.0f}"),
    "data_wait": ("Data wait", "{:.1%}"),
}


class History:
    """The lines of `metrics.jsonl` as curves."""

    def __init__(self) -> None:
        self.step = 0
        self.training: dict[str, Curve] = defaultdict(Curve)
        self.accuracies: dict[str, Curve] = defaultdict(Curve)
        """The validation figures, by the set's name and the metric's."""
        self.spreads: dict[str, Curve] = defaultdict(Curve)

    def add(self, line: metrics.Line) -> None:
        self.step = max(self.step, line["step"])
        for key, value in metrics.figures_of(line).items():
            if "set" not in line:
                self.training[key].add(line["step"], value)
            elif key == "spread":
                self.spreads[line["set"]].add(line["step"], value)
            elif metric := _metric(key, line):
                self.accuracies[f"{line['set']}: {metric}"].add(line["step"], value)


def _metric(key: str, line: metrics.Line) -> str | None:
    """Name a validation figure, if the page draws it. A set with an accuracy shows no TARs."""
    if key == "accuracy":
        return "verification accuracy"
    if ranked := re.fullmatch(r"(top|rank)_?(\d+)", key):
        return f"{ranked[1]}-{ranked[2]} accuracy"
    if key.startswith("tar_at_far_") and "accuracy" not in line:
        return key.replace("tar_at_far_", "TAR at FAR ")
    return None


class ReportWriter(Reporter):
    """Open this after `MetricsFile`, which first drops the steps that a resumed run repeats."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._history = History()
        self._sections: dict[str, tuple[str, PairSection]] = {}
        """Each set's latest caption and section."""
        self._not_finite: dict[str, int] = {}
        """How many of each set's latest embeddings were not finite."""
        self._due = 0.0
        for line in metrics.read_lines(run.folder):
            self._history.add(line)

    def progress(self, progress: Progress) -> None:
        self._history.add(metrics.progress_line(progress))
        if time.monotonic() >= self._due:
            self._write("training")

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        for line in metrics.validation_lines(step, scores):
            self._history.add(line)
        for name, score in scores.items():
            self._not_finite[name] = score.health.not_finite
            if score.shown_in_training and score.scored_pairs:
                section = pair_section(score.scored_pairs, HARDEST)
                self._sections[name] = f"step {step:,}: {score}", section
        self._write("training")

    def close(self, outcome: Outcome) -> None:
        self._write(outcome)

    def _write(self, status: str) -> None:
        began = time.monotonic()
        try:
            self._render(status)
        finally:
            now = time.monotonic()
            self._due = now + max(LEAST_SECONDS_BETWEEN, (now - began) / MOST_SHARE_OF_TIME)

    def _render(self, status: str) -> None:
        run, history = self._run, self._history
        chosen, defaults = _settings(run.settings)
        write_page(
            run.folder / REPORT,
            __package__,
            "page.html",
            durable=False,
            name=run.folder.resolve().name,
            status=status,
            recipe=_recipe(run.settings),
            not_finite={name: count for name, count in self._not_finite.items() if count},
            collapsed={
                name: curve.last
                for name, curve in history.spreads.items()
                if curve.last[1] < COLLAPSED_BELOW and not self._not_finite.get(name)
            },
            tiles=_tiles(run, history),
            charts=_charts(run, history),
            accuracies=history.accuracies,
            sections=self._sections,
            chosen=chosen,
            defaults=defaults,
        )


def _recipe(settings: Settings) -> str:
    ranks = settings.world_size
    facts = [
        settings.network,
        settings.loss,
        settings.dataset,
        settings.num_classes and f"{settings.num_classes:,} classes",
        settings.partial_fc and f"Partial FC at {settings.sample_rate:g}",
        f"batch {settings.pass_batch} on {f'each of {ranks} ranks' if ranks > 1 else '1 rank'}",
    ]
    return " · ".join(str(fact) for fact in facts if fact)


def _tiles(run: Run, history: History) -> list[tuple[str, str, str]]:
    epoch = history.step / run.steps_per_epoch
    tiles = [("Step", f"{history.step:,}", f"of {run.last_step:,}, epoch {epoch:.1f}")]
    for name, curve in history.accuracies.items():
        tiles.append((name, f"{curve.last[1]:.2%}", f"at step {curve.last[0]:,}"))
    for key, (title, form) in _FIGURES.items():
        if key in history.training:
            tiles.append((title, form.format(history.training[key].last[1]), ""))
    return tiles


def _charts(run: Run, history: History) -> list[Chart]:
    x = axis_over(0, max(run.last_step, history.step, 5), exact=True)
    charts = []
    for key, (title, _) in _FIGURES.items():
        if curve := history.training.get(key):
            points = curve.points()
            values = [value for _, value in points]
            if key in ("data_wait", "accuracy"):
                y = axis_over(0, max(0.05, *values), percent)
            else:
                y = axis_over(min(0, *values), max(values))
            x_name = "step" if curve.span == 1 else f"step (means of {curve.span:,} reports)"
            charts.append(Chart(title, [Trace(points, filled=True)], x, y, x_name))
    if accuracies := history.accuracies:
        traces = [Trace(curve.points(), name, dots=True) for name, curve in accuracies.items()]
        values = [value for trace in traces for _, value in trace.points]
        low = min(0.99, *values)
        y = axis_over(low, max(low + 0.01, *values), percent)
        charts.insert(1, Chart("Validation", traces, x, y, "step"))
    if spreads := history.spreads:
        traces = [Trace(curve.points(), name, dots=True) for name, curve in spreads.items()]
        title = "Spread of the embeddings (0 is a collapse)"
        charts.insert(2, Chart(title, traces, x, axis_over(0, 1), "step"))
    return charts


def _settings(settings: Settings) -> tuple[dict[str, str], dict[str, str]]:
    """Return as text the settings that were chosen, and the settings that have their defaults."""
    chosen: dict[str, str] = {}
    defaults: dict[str, str] = {}
    for key, value in sorted(public_settings(settings).items()):
        group = defaults if getattr(settings, key) == Settings.model_fields[key].default else chosen
        group[key] = (
            json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
        )
    return chosen, defaults
