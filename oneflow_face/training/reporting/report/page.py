"""The page's HTML. Every piece of a user's text is escaped where it enters."""

import json
import time
from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import oneflow_face
from oneflow_face.config.settings import Settings
from oneflow_face.training.reporting.interface import Run
from oneflow_face.training.reporting.redact import public_settings
from oneflow_face.training.reporting.report.charts import Trace, axis_over, chart, percent, short
from oneflow_face.training.reporting.report.history import Curve, History

RELOAD_SECONDS = 30
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Key in the metrics: its title, and how its latest value is written.
_FIGURES = {
    "loss": ("Loss", "{:.3f}"),
    "lr": ("Learning rate", "{:.3g}"),
    "images_per_s": ("Images per second", "{:,.0f}"),
    "data_wait": ("Data wait", "{:.1%}"),
}


def render(run: Run, status: str, history: History, sections: Iterable[str]) -> str:
    """`status` is an outcome or `training`; `sections` are finished HTML."""
    name = escape(run.folder.resolve().name)
    reload = f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">' * (status == "training")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">{reload}
<link rel="icon" href="data:,"><title>{name}: {status}</title>
<style>{_style()}</style></head><body>
<header><h1>{name}</h1><span class="status {status}">{status}</span>
<p>{escape(_recipe(run.settings))}</p></header>
<dl class="tiles">{_tiles(run, history)}</dl>
<div class="figures">{_curves(run, history)}</div>
{"".join(sections)}
<h2>Settings</h2><div class="card">{_settings(run.settings)}</div>
<footer>Written on {time.strftime("%Y-%m-%d at %H:%M:%S %Z")} by oneflow-face
{oneflow_face.__version__}. Every figure of the curves is in metrics.jsonl.</footer>
</body></html>
"""


@cache
def _style() -> str:
    return Path(__file__).with_name("style.css").read_text(encoding="utf-8")


def _recipe(settings: Settings) -> str:
    ranks = settings.world_size
    facts = [
        settings.network,
        settings.loss,
        settings.dataset,
        settings.num_classes and f"{settings.num_classes:,} classes",
        settings.partial_fc and f"Partial FC at {settings.sample_rate:g}",
        f"batch {settings.batch_size} on {f'each of {ranks} ranks' if ranks > 1 else '1 rank'}",
    ]
    return " · ".join(str(fact) for fact in facts if fact)


def _accuracies(history: History) -> dict[str, Curve]:
    return {
        name if key == "accuracy" else f"{name} {key}": curve
        for name, curves in history.validation.items()
        for key, curve in curves.items()
        if key == "accuracy" or key.startswith("top")
    }


def _tiles(run: Run, history: History) -> str:
    epoch = history.step / run.steps_per_epoch
    tiles = [("Step", f"{history.step:,}", f"of {run.last_step:,}, epoch {epoch:.1f}")]
    for name, curve in _accuracies(history).items():
        tiles.append((name, f"{curve.last[1]:.2%}", f"at step {curve.last[0]:,}"))
    for key, (title, form) in _FIGURES.items():
        if key in history.training:
            tiles.append((title, form.format(history.training[key].last[1]), ""))
    return "".join(
        f"<div><dt>{escape(title)}</dt><dd>{value}<small>{note}</small></dd></div>"
        for title, value, note in tiles
    )


def _curves(run: Run, history: History) -> str:
    x = axis_over(0, max(run.last_step, history.step, 5), exact=True)
    figures = []
    for key, (title, _) in _FIGURES.items():
        if curve := history.training.get(key):
            points = curve.points()
            values = [value for _, value in points]
            if key == "data_wait":
                y = axis_over(0, max(0.05, *values), percent)
            else:
                y = axis_over(min(0, *values), max(values), short)
            x_name = "step" if curve.span == 1 else f"step (means of {curve.span:,} reports)"
            figures.append(chart(title, [Trace(points, filled=True)], x, y, x_name))
    if accuracies := _accuracies(history):
        traces = [Trace(curve.points(), name, dots=True) for name, curve in accuracies.items()]
        values = [value for trace in traces for _, value in trace.points]
        y = axis_over(min(0.99, *values), max(0.01, *values), percent)
        figures[1:1] = [chart("Accuracy", traces, x, y, "step")]
        figures.append(_best_scores(accuracies))
    return "".join(figures) or "<p>The curves appear after the first logging step.</p>"


def _best_scores(accuracies: dict[str, Curve]) -> str:
    rows = "".join(
        f"<tr><td>{escape(name)}<td>{curve.first[1]:.2%}<td>{curve.last[1]:.2%}"
        f"<td>{curve.best[1]:.2%}<td>{curve.best[0]:,}"
        for name, curve in accuracies.items()
    )
    return (
        "<figure><figcaption><h3>Scores</h3></figcaption><table>"
        f"<tr><th>set<th>first<th>latest<th>best<th>best at{rows}</table></figure>"
    )


def _settings(settings: Settings) -> str:
    values = public_settings(settings)
    fields = Settings.model_fields
    usual = {key: values[key] for key in values if getattr(settings, key) == fields[key].default}
    chosen = {key: values[key] for key in values if key not in usual}
    return (
        f"{_listing(chosen)}<details><summary>{len(usual)} more at their defaults</summary>"
        f"{_listing(usual)}</details>"
    )


def _listing(values: dict[str, Any]) -> str:
    rows = "".join(
        f"<div><dt>{key}</dt><dd>{escape(_plain(value))}</dd></div>"
        for key, value in sorted(values.items())
    )
    return f'<dl class="settings">{rows}</dl>'


def _plain(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
