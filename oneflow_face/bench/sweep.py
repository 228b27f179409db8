"""One benchmark for each class count and kind of head, each in a job of its own."""

import csv
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from oneflow_face.bench.job import bench
from oneflow_face.bench.options import BenchOptions
from oneflow_face.config.settings import Settings
from oneflow_face.errors import JobError, UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.launch.placement import outside_placement
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_destination, check_output_folder
from oneflow_face.training.memory.check import REFUSAL

log = logging.getLogger(__name__)

Row = dict[str, Any]

HEADS = ("replicated", "split", "sampled")
TABLE, PLOT = "sweep.csv", "sweep.png"

_USUAL_RATE = 0.1
_COUNT = re.compile(r"(\d{1,10}(?:\.\d+)?)([kKmM]?)", re.ASCII)
_MOST_COUNTS = 100
_FIGURES = ("images_per_s", "step_ms", "step_ms_p10", "step_ms_p90", "peak_memory_mb", "speedup")
_COLUMNS = ("num_classes", "head", "sample_rate", "outcome", *_FIGURES)
_OUT_OF_MEMORY = {
    f"{REFUSAL}:": "by the plan",
    "killed by SIGKILL": "a rank was killed",
    "out of memory|allocate memory|Unable to allocate|MemoryError|bad_alloc": "allocation failed",
}


def parse_counts(text: str) -> list[int]:
    counts = set()
    for word in text.split(","):
        found = _COUNT.fullmatch(word.strip().replace("_", ""))
        scale = {"": 1, "k": 10**3, "m": 10**6}[found[2].lower()] if found else 0
        count = round(float(found[1]) * scale) if found else 0
        if not 2 <= count < 2**31:
            raise UserError(
                f"--sweep has {word!r}. Give class counts from 2 to 2 billion, as in 100k,1M,10M."
            )
        counts.add(count)
    if len(counts) > _MOST_COUNTS:
        raise UserError(f"--sweep has {len(counts)} counts. Give at most {_MOST_COUNTS}.")
    return sorted(counts)


def parse_heads(text: str | None, ranks: int) -> list[str]:
    """Parse `--heads`. The default is every kind, but one rank has no use for `replicated`."""
    if text is None:
        return list(HEADS if ranks > 1 else HEADS[1:])
    heads = list(dict.fromkeys(word.strip() for word in text.split(",")))
    if unknown := [head for head in heads if head not in HEADS]:
        raise UserError(f"--heads has {unknown[0]!r}. Choose from {', '.join(HEADS)}.")
    return heads


def points(settings: Settings, counts: Sequence[int], heads: Sequence[str]) -> list[Settings]:
    rate = settings.sample_rate if settings.sample_rate < 1 else _USUAL_RATE
    return [
        settings.changed(
            num_classes=count,
            model_parallel=head != "replicated",
            sample_rate=rate if head == "sampled" else 1.0,
        )
        for count in counts
        for head in heads
    ]


def sweep(
    jobs: Sequence[Settings], options: BenchOptions, folder: Path, *, overwrite: bool = False
) -> dict[str, Any]:
    """Run the jobs, and save the table after each, so that an interrupted sweep keeps its rows."""
    if outside_placement(jobs[0]):
        raise UserError("--sweep starts its own jobs. Run it once, and not under torchrun or srun.")
    folder = check_output_folder(folder)
    for name in (TABLE, PLOT):
        check_destination(folder / name, inputs=(), overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for settings in jobs:
        rows.append(row := _run(settings, options))
        found = f"{row['images_per_s']:,.1f} img/s" if row["outcome"] == "ok" else row["outcome"]
        point = f"{row['num_classes']:,} classes, {row['head']}"
        log.info("%d of %d: %s: %s", len(rows), len(jobs), point, found)
        _write_csv(rows, folder / TABLE)
        _plot(rows, folder / PLOT, simulated=bool(options.simulate_ranks))
    files = {"csv": str(folder / TABLE), "plot": str(folder / PLOT)}
    return {"rows": rows, "simulated": bool(options.simulate_ranks), **files}


def _run(settings: Settings, options: BenchOptions) -> Row:
    head = HEADS[settings.model_parallel + settings.partial_fc]
    result, outcome = {}, "ok"
    try:
        result = run_job(bench, settings, asdict(options))
    except (UserError, JobError) as error:
        causes = [cause for sign, cause in _OUT_OF_MEMORY.items() if re.search(sign, str(error))]
        if not causes:
            raise
        outcome = f"out of memory ({causes[0]})"
    point = {"num_classes": settings.num_classes, "head": head, "sample_rate": settings.sample_rate}
    return point | {"outcome": outcome} | {name: result.get(name) for name in _FIGURES}


def _write_csv(rows: Sequence[Row], path: Path) -> None:
    with atomic.replacing(path) as temporary, temporary.open("w") as file:
        writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {name: round(row[name], 3) for name in _FIGURES if row[name]})


def _plot(rows: Sequence[Row], path: Path, *, simulated: bool) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(9, 3.8), dpi=130, layout="constrained")
    labels = {"images_per_s": "Images per second", "peak_memory_mb": "Peak MiB on a rank"}
    for axes, (name, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for place, head in enumerate(HEADS):
            own = [row for row in rows if row["head"] == head]
            ran = {row["num_classes"]: row[name] for row in own if row["outcome"] == "ok"}
            failed = [row["num_classes"] for row in own if row["outcome"] != "ok"]
            if ran:
                axes.plot(list(ran), list(ran.values()), f"C{place}o-", label=head)
            if failed:
                heights, along = [0.03 + 0.05 * place] * len(failed), axes.get_xaxis_transform()
                text = f"{head}: out of memory"
                axes.plot(failed, heights, f"C{place}x", label=text, transform=along)
        axes.set(xscale="log", xlabel="Classes", ylabel=label, ylim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.get_legend_handles_labels()[0], loc="outside right upper")
    if simulated:
        figure.suptitle("Simulated: one rank ran")
    with atomic.replacing(path) as temporary:
        figure.savefig(temporary, format="png")
