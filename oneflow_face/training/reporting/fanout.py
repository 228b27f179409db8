"""One reporter that passes each event to all of a run's reporters, and never raises."""

import logging
from collections.abc import Callable, Mapping

from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Score
from oneflow_face.training.reporting.interface import Outcome, Progress, Reporter, Run
from oneflow_face.training.reporting.metrics import MetricsFile
from oneflow_face.training.reporting.report.page import ReportWriter
from oneflow_face.training.reporting.terminal import LoaderAdvice, Terminal
from oneflow_face.training.reporting.trackers.threads import Trackers
from oneflow_face.training.reporting.trackers.tracked_run import begin_tracked_run
from oneflow_face.weights import run_files

log = logging.getLogger(__name__)


def open_reporters(run: Run) -> Reporter:
    """Open the reporters of a run whose folder exists."""
    try:
        tracked = begin_tracked_run(run)
    except (UserError, OSError) as error:
        log.warning("This job is not reported to MLflow or Weights & Biases: %s", error)
        tracked = None
    metrics_file = MetricsFile(run)  # It comes before the report, which reads it.
    return Fanout(
        {
            run_files.METRICS: metrics_file,
            run_files.REPORT: ReportWriter(run),
            "the progress display": Terminal(run),
            "the loader's advice": LoaderAdvice(run),
            # The trackers come last, because closing them may take a while.
            "the trackers": Trackers(run, metrics_file.scored, tracked),
        }
    )


class Fanout(Reporter):
    """Calls each reporter in turn. One that fails gets one warning, and is still called later."""

    def __init__(self, reporters: Mapping[str, Reporter]) -> None:
        self._reporters = reporters
        self._failed: set[str] = set()

    def progress(self, progress: Progress) -> None:
        self._tell(lambda reporter: reporter.progress(progress))

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        self._tell(lambda reporter: reporter.validation(step, scores))

    def close(self, outcome: Outcome) -> None:
        """Close every reporter, and ignore all later calls."""
        self._tell(lambda reporter: reporter.close(outcome))
        self._reporters = {}

    def _tell(self, call: Callable[[Reporter], None]) -> None:
        for name, reporter in self._reporters.items():
            try:
                call(reporter)
            except Exception as error:
                if name not in self._failed:
                    self._failed.add(name)
                    log.warning("Could not update %s: %s. Training goes on.", name, error)
