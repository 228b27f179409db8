"""The training loop: load, step, report, save, validate."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.batch import Batch
from oneflow_face.engines.interface import Engine
from oneflow_face.evaluation.interface import Score
from oneflow_face.ranks.context import RankContext
from oneflow_face.training.checkpoints.saving import Saver
from oneflow_face.training.meter import Meter
from oneflow_face.training.profiling import Profiler
from oneflow_face.training.reporting.interface import Progress, Reporter
from oneflow_face.training.schedule import Schedule
from oneflow_face.training.step_stats import StatsReader
from oneflow_face.weights.checkpoint import Manifest


@dataclass
class Loop:
    settings: Settings
    context: RankContext
    schedule: Schedule
    engine: Engine
    meter: Meter
    saver: Saver
    reporter: Reporter
    score_sets: Callable[[], Mapping[str, Score]] | None
    start: Manifest
    """Where the run stands before its next step."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """The latest, on rank 0."""

    def __post_init__(self) -> None:
        self._stats = StatsReader(self.engine, self.start.step)
        steps = self.schedule.profiled_steps()
        self._profiler = Profiler(self.engine, steps, self.saver.folder, self.context.rank)

    def run(self, batches: Iterator[Batch]) -> int:
        """Train to the last step, or until asked to stop. Returns the step that was saved last."""
        schedule, step, stopping = self.schedule, self.start.step, False
        if step and self._validates_at(step):  # The earlier job may have ended before it could.
            self._validate_and_keep_best(step, saved=True)
        self.meter.restart()
        with closing(self._profiler):
            while step < schedule.last_step and not stopping:
                step += 1
                stopping = self._take_step(step, batches)
                saving = stopping or schedule.falls_on(step, schedule.checkpoint_every)
                validating = not stopping and self._validates_at(step)
                logging = step % self.settings.log_every == 0 or self._stats.diverged(step)
                if logging or saving or validating:
                    self._report(step)
                    if saving:  # First, so that nothing that ends a long validation loses work.
                        self._save(step)
                    if validating:
                        self._validate_and_keep_best(step, saved=saving)
                    self.meter.restart()
        return step

    def validate(self, step: int) -> float | None:
        """The mean of the sets' headline figures, on every rank."""
        if self.score_sets is None:
            return None
        self.engine.share_statistics()
        self.scores = self.score_sets()
        self.reporter.validation(step, self.scores)
        headlines = [score.headline for score in self.scores.values()]
        return self.context.group.announce(fmean(headlines) if headlines else None)

    def _take_step(self, step: int, batches: Iterator[Batch]) -> bool:
        """True if the job has been asked to stop."""
        self.context.expects_slow_work = step == self.start.step + 1 or self.schedule.changes_graph(
            step
        )
        with self._profiler.around(step):
            with self.meter.waiting_for_data(), self.engine.phases("data"):
                batch = next(batches)
            self.engine.step(batch, self.schedule.rates(step))
        stopping = self.meter.finish_step(batch)
        self.context.has_progress = True
        return stopping

    def _report(self, step: int) -> None:
        stats, (speed, wait) = self._stats.take(step), self.meter.speed()
        epoch, lr = self.schedule.epoch(step), self.schedule.rates(step).lr
        self.reporter.progress(Progress(step, epoch, stats.loss, lr, speed, wait, stats.skipped))
        self._stats.check(step)

    def _save(self, step: int) -> None:
        position = self.start.position + (step - self.start.step) * self.settings.global_batch
        now = {"step": step, "position": position, "bad_images": tuple(self.meter.bad_images)}
        self.saver.save(self.start.model_copy(update=now))

    def _validates_at(self, step: int) -> bool:
        return self.score_sets is not None and self.schedule.falls_on(step, self.schedule.val_every)

    def _validate_and_keep_best(self, step: int, *, saved: bool) -> None:
        score = self.validate(step)
        if not saved and self.saver.is_best(score):
            self._save(step)
        self.saver.rate(step, score)
