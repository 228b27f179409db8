"""The trackers as one reporter. Each is written by a thread of its own, so a step never waits."""

import logging
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from oneflow_face.config.secrets import mongo_login
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Score
from oneflow_face.training.reporting import metrics
from oneflow_face.training.reporting.interface import Outcome, Progress, Reporter, Run
from oneflow_face.training.reporting.redact import bare_host, without_secrets
from oneflow_face.training.reporting.trackers.tracked_run import TrackedRun, read_record
from oneflow_face.weights.run_files import METRICS

log = logging.getLogger(__name__)

CLOSE_SECONDS = 20.0
LEAST_SECONDS_BETWEEN = 1.0
# Each attempt to open a run in W&B leaves a folder, so the attempts become rarer.
_MOST_SECONDS_BETWEEN_OPENINGS = 300.0
# Sacred rewrites its whole file each time, and holds the interpreter's lock meanwhile.
_MOST_SHARE_OF_TIME = 0.01
_MOST_LINES_AT_ONCE = 20_000
# Each tracker's setting maps to the extra that it needs, and to that extra's modules.
_NEEDS = {
    "tensorboard": ("tensorboard", ["tensorboard"]),
    "sacred_dir": ("sacred", ["sacred", "pkg_resources"]),
    "sacred_mongo_host": ("sacred", ["sacred", "pkg_resources", "pymongo"]),
    "mlflow_uri": ("mlflow", ["mlflow"]),
    "wandb_project": ("wandb", ["wandb"]),
}


class Tracker(Protocol):
    def write(self, series: metrics.Series) -> None:
        """Store the points, and remove those stored from `series`. A failed call is repeated."""

    def finish(self, outcome: Outcome, result: float | None) -> None: ...


def check_trackers(settings: Settings, folder: Path | None = None) -> None:
    """Refuse a tracker that cannot work as it is set up. One that is only down passes."""
    _check_packages(settings)
    if not (settings.mlflow_uri or settings.wandb_project):
        return
    record = read_record(folder or settings.run_folder)
    # An address that this run already uses is not asked again, so that no restart depends on it.
    if settings.mlflow_uri and not (record and record.mlflow_uri == settings.mlflow_uri):
        from oneflow_face.training.reporting.trackers.mlflow_runs import check_server

        check_server(settings.mlflow_uri, settings.mlflow_experiment)
    if settings.wandb_project:
        from oneflow_face.training.reporting.trackers.wandb_runs import start_client

        start_client(settings)


def _check_packages(settings: Settings) -> None:
    for key, (extra, modules) in _NEEDS.items():
        for module in modules if getattr(settings, key) else ():
            spec = find_spec(module)
            # A plain folder of that name, such as a tracker's own output, has no origin.
            if spec is None or spec.origin is None:
                raise UserError(
                    f"{key} is set, but {sys.executable} has no module {module}. "
                    f'Install it with: pip install "oneflow-face[{extra}]"'
                )


class Trackers(Reporter):
    def __init__(
        self, run: Run, scored: Collection[tuple[int, str]], tracked: TrackedRun | None
    ) -> None:
        """Start the threads. The trackers already have each (step, set) that is in `scored`."""
        self._scored = scored
        self._secrets = run.settings.secrets()
        self._result: float | None = None
        self._threads: list[_TrackerThread] = []
        if run.settings.tensorboard:
            with self._importing("TensorBoard") as add:
                from oneflow_face.training.reporting.trackers.event_file import EventFile

                add(partial(EventFile, run))
        if folder := run.settings.sacred_dir:
            with self._importing(f"Sacred's folder {folder}") as add:
                from oneflow_face.training.reporting.trackers.sacred_runs import FileRun

                add(partial(FileRun, run))
        if host := run.settings.sacred_mongo_host:
            with self._importing(f"Sacred's MongoDB on {bare_host(host)}") as add:
                from oneflow_face.training.reporting.trackers.sacred_runs import MongoRun

                add(partial(MongoRun, run, mongo_login(host, self._secrets)))
        if tracked and (uri := run.settings.mlflow_uri):
            with self._importing(f"MLflow on {bare_host(uri)}", tracked.history) as add:
                from oneflow_face.training.reporting.trackers.mlflow_runs import MlflowRun

                add(partial(MlflowRun, run, tracked))
        if tracked and run.settings.wandb_project:
            missed = () if tracked.is_in_wandb else tracked.history
            with self._importing("Weights & Biases", missed) as add:
                from oneflow_face.training.reporting.trackers.wandb_runs import WandbRun

                add(partial(WandbRun, run, tracked))

    def progress(self, progress: Progress) -> None:
        self._send([metrics.progress_line(progress)])

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        if scores:
            self._result = float(next(iter(scores.values())).headline)
        self._send(metrics.validation_lines(step, scores, self._scored))

    def close(self, outcome: Outcome) -> None:
        for thread in self._threads:
            thread.end(outcome, self._result)
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if not thread.finished:
                log.warning(
                    "%s did not get the end of this run. All its figures are in %s.",
                    thread.name,
                    METRICS,
                )

    def _send(self, lines: list[metrics.Line]) -> None:
        for thread in self._threads:
            thread.lines.extend(lines)

    @contextmanager
    def _importing(
        self, name: str, history: Iterable[metrics.Line] = ()
    ) -> Iterator[Callable[[Callable[[], Tracker]], None]]:
        """Yield a function that starts a tracker's thread, and only warn if the block fails.

        The block imports the tracker on the main thread, where it cannot race with the framework's
        imports. The tracker is given `history` before this job's own lines.
        """

        def add(opener: Callable[[], Tracker]) -> None:
            self._threads.append(_TrackerThread(name, opener, history, self._secrets))

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "pkg_resources is deprecated")
                yield add
        except Exception as error:
            reason = _reason(error, self._secrets)
            log.warning("%s cannot be started: %s. Training goes on.", name, reason)


class _TrackerThread(threading.Thread):
    def __init__(
        self,
        name: str,
        open_tracker: Callable[[], Tracker],
        history: Iterable[metrics.Line],
        secrets: Mapping[str, str],
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.lines: deque[metrics.Line] = deque(history)
        self.finished = False
        self._open_tracker = open_tracker
        self._secrets = secrets
        self._ended = threading.Event()
        self.start()

    def end(self, outcome: Outcome, result: float | None) -> None:
        self._ending = outcome, result
        self._ended.set()

    def run(self) -> None:
        tracker: Tracker | None = None
        unsent: metrics.Series = {}
        failing = last_round = False
        least_pause = LEAST_SECONDS_BETWEEN
        while not last_round:
            last_round, began = self._ended.is_set(), time.thread_time()
            try:
                if tracker is None:
                    least_pause = min(2 * least_pause, _MOST_SECONDS_BETWEEN_OPENINGS)
                    tracker, began = self._open_tracker(), time.thread_time()
                    least_pause = LEAST_SECONDS_BETWEEN
                tracker.write(unsent := unsent or self._take())
                if last_round:
                    while unsent := self._take():
                        tracker.write(unsent)
                    tracker.finish(*self._ending)
                    self.finished = True
                if failing:
                    log.info("%s is back, and is given what it missed.", self.name)
                failing = False
            except Exception as error:
                if not failing:
                    sequel = "" if last_round else " Training goes on, and it is tried again."
                    reason = _reason(error, self._secrets)
                    log.warning("%s cannot be written: %s.%s", self.name, reason, sequel)
                failing = True
            pause = (time.thread_time() - began) / _MOST_SHARE_OF_TIME
            self._ended.wait(max(least_pause, pause))

    def _take(self) -> metrics.Series:
        count = min(len(self.lines), _MOST_LINES_AT_ONCE)
        return metrics.series_of(self.lines.popleft() for _ in range(count))


def _reason(error: Exception, secrets: Mapping[str, str]) -> str:
    text = str(error).partition(" (configured timeouts")[0] or type(error).__name__
    return without_secrets(text, secrets)[:300].rstrip(".")
