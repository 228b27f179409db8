"""Keeps `report.html` up to date, at a bounded share of the run's time."""

import time
from collections.abc import Mapping

from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.verification import VerificationScore
from oneflow_face.system import atomic
from oneflow_face.training.reporting import metrics
from oneflow_face.training.reporting.interface import Outcome, Progress, Run
from oneflow_face.training.reporting.report.history import History
from oneflow_face.training.reporting.report.page import render
from oneflow_face.training.reporting.report.pairs import pair_section

FILE_NAME = "report.html"
LEAST_SECONDS_BETWEEN = 10.0
MOST_SHARE_OF_TIME = 0.002


class ReportWriter:
    """Open it after `MetricsFile`, which leaves the history that the run goes on from."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._history = History()
        self._sections: dict[str, str] = {}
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
            if isinstance(score, VerificationScore):
                self._sections[name] = pair_section(name, step, score)
        self._write("training")

    def close(self, outcome: Outcome) -> None:
        self._write(outcome)

    def _write(self, status: str) -> None:
        began = time.monotonic()
        try:
            page = render(self._run, status, self._history, self._sections.values())
            with atomic.replacing(self._run.folder / FILE_NAME, durable=False) as temporary:
                # A path may hold bytes that are not UTF-8.
                temporary.write_text(page, encoding="utf-8", errors="replace")
        finally:
            now = time.monotonic()
            self._due = now + max(LEAST_SECONDS_BETWEEN, (now - began) / MOST_SHARE_OF_TIME)
