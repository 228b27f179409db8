"""What a person who watches a run is told: its progress, and when the loader holds it back."""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from statistics import median

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from oneflow_face.config.settings import DataSettings
from oneflow_face.evaluation.interface import Score
from oneflow_face.system.console import console
from oneflow_face.training.reporting.interface import Outcome, Progress, Reporter, Run

log = logging.getLogger(__name__)

# The loader is blamed only after this many slow reports and steps, and so not for a cold start.
HIGH_WAIT = 0.2
LASTING_REPORTS = 3
LASTING_STEPS = 30
# Rich answers a broken pipe with SystemExit.
_TERMINAL_MAY_BE_GONE = suppress(OSError, SystemExit)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Terminal(Reporter):
    """Shows a progress bar on a terminal and plain lines elsewhere. The log gets the lines."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._speeds: deque[float] = deque(maxlen=15)
        self._last_line: str | None = None
        self._live: Live | None = None
        if console.is_interactive:
            # The bar is drawn on reports only, so that no thread competes with the step.
            self._live = Live(
                self._bar(run.start_step, "", "taking the first steps"),
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)

    def progress(self, progress: Progress) -> None:
        self._speeds.append(progress.images_per_s)
        figures, left = _figures(progress), self._time_left(progress.step)
        self._last_line = f"{self._position(progress.step)}  {figures}  {left}".rstrip()
        log.log(logging.DEBUG if self._live else logging.INFO, "%s", self._last_line)
        if self._live:
            with _TERMINAL_MAY_BE_GONE:
                self._live.update(self._bar(progress.step, left, figures), refresh=True)

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            log.info("%s  %s: %s", self._position(step), name, score)

    def close(self, outcome: Outcome) -> None:
        if self._live:
            live, self._live = self._live, None
            with _TERMINAL_MAY_BE_GONE:
                live.stop()
                if self._last_line:
                    console.print(self._last_line)

    def _position(self, step: int) -> str:
        return f"step {step}/{self._run.last_step}"

    def _time_left(self, step: int) -> str:
        # The median is not misled by the first steps, which compile.
        speed = median(self._speeds)
        if not speed > 0:
            return ""
        images = max(0, self._run.last_step - step) * self._run.settings.global_batch
        return f"{clock(images / speed)} left"

    def _bar(self, step: int, left: str, figures: str) -> Table:
        bar = Table.grid(padding=(0, 2), expand=True)
        bar.add_column(no_wrap=True)
        bar.add_column(ratio=1)
        bar.add_column(no_wrap=True)
        bar.add_row(self._position(step), ProgressBar(self._run.last_step, step), left)
        lines = Table.grid(expand=True)
        lines.add_row(bar)
        lines.add_row(Text(figures))
        return lines


def _figures(progress: Progress) -> str:
    speed = progress.images_per_s
    figures = [
        f"epoch {progress.epoch:.2f}",
        "loss -" if progress.loss is None else f"loss {progress.loss:.4f}",
        *([] if progress.teacher_loss is None else [f"teacher {progress.teacher_loss:.4f}"]),
        *([] if progress.accuracy is None else [f"accuracy {progress.accuracy:.1%}"]),
        f"lr {progress.lr:.3g}",
        f"{speed:,.{1 if speed < 100 else 0}f} img/s",
        f"data wait {progress.data_wait:.0%}",
    ]
    if progress.skipped:
        figures.append(f"{progress.skipped} skipped")
    return "  ".join(figures)


class LoaderAdvice(Reporter):
    """Warns once if the devices keep waiting for data, and names the settings that help."""

    def __init__(self, run: Run) -> None:
        self._settings = run.settings
        self._calm_step = run.start_step
        self._waits: list[float] = []
        self._said = False

    def progress(self, progress: Progress) -> None:
        if self._said:
            return
        if not progress.data_wait >= HIGH_WAIT:
            self._calm_step, self._waits = progress.step, []
            return
        self._waits.append(progress.data_wait)
        steps = progress.step - self._calm_step
        if len(self._waits) >= LASTING_REPORTS and steps >= LASTING_STEPS:
            self._said = True
            log.warning(
                "The loader limits this run: the last %d steps spent %.0f%% of their time "
                "waiting for data. %s",
                steps,
                100 * sum(self._waits) / len(self._waits),
                _remedies(self._settings),
            )


def _remedies(settings: DataSettings) -> str:
    if settings.use_synthetic_data:
        return "The data is synthetic, so the ranks are short of CPU cores."
    now = f" (now {settings.decode_threads})" if settings.decode_threads else ""
    cores = f"If cores are idle, raise decode_threads{now}."
    if settings.stage_dir:
        return cores
    disk = "If the disk is slow, set stage_dir to a RAM disk such as /dev/shm"
    if settings.shuffle and settings.shuffle_run < 256:
        disk += ", or read longer runs with shuffle_run=256"
    return f"{disk}. {cores}"
