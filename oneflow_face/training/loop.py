"""The training loop: load, step, report, save, validate."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Engine, StepStats
from oneflow_face.errors import JobError
from oneflow_face.evaluation.interface import Score, ScoringFailedError, ScoringStoppedError
from oneflow_face.launch.result import STOPPED_EARLY, StoppedError
from oneflow_face.training.meter import Meter
from oneflow_face.training.reporting.interface import Progress, Reporter
from oneflow_face.training.saving import Saver
from oneflow_face.training.schedule import Schedule
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.run_files import PROFILE

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 20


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
    owes_validation: bool = False
    """Whether a stop came before the last step taken was scored. A resumed job makes that up."""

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
                self.owes_validation = self._validates_at(step)
                validating = self.owes_validation and not stopping
                logging = step % self.settings.log_every == 0 or self._stats.diverged(step)
                if logging or saving or validating:
                    self._report(step)
                    if saving:  # First, so that nothing that ends a long validation loses work.
                        self._save(step)
                    if validating:
                        self._validate_and_keep_best(step, saved=saving)
                        stopping = self.owes_validation
                    self.meter.restart()
        return step

    def validate(self, step: int) -> float | None:
        """The mean of the sets' headline figures, on every rank. None if it was cut short."""
        if self.score_sets is None:
            return None
        self.engine.broadcast_statistics()
        try:
            self.scores = self.score_sets()
        except ScoringFailedError as error:
            if not self.context.has_progress:
                raise
            self.meter.failure = str(error)
            return None
        except ScoringStoppedError:
            if not self.context.has_progress:
                raise StoppedError(STOPPED_EARLY.message) from None
            log.info("Leaving the validation of step %d, which resume=True makes up.", step)
            return None
        self.owes_validation = False
        self.reporter.validation(step, self.scores)
        headlines = [score.headline for score in self.scores.values()]
        return self.context.group.broadcast_object(fmean(headlines) if headlines else None)

    def _take_step(self, step: int, batches: Iterator[Batch]) -> bool:
        """True if the job has been asked to stop."""
        first = step == self.start.step + 1
        self.context.expects_slow_work = first or self.schedule.changes_graph(step)
        with self._profiler.around(step):
            with self.engine.data_wait.measuring(), self.engine.phases("data"):
                batch = next(batches)
            self.engine.step(batch, self.schedule.rates(step))
        stopping = self.meter.sync(batch, data_wait=self.engine.data_wait.seconds())
        self.context.has_progress = True
        return stopping

    def _report(self, step: int) -> None:
        stats, (speed, wait) = self._stats.take(step), self.meter.speed()
        epoch, lr = self.schedule.epoch(step), self.schedule.rates(step).lr
        figures = stats.loss, lr, speed, wait, stats.skipped, stats.teacher_loss
        self.reporter.progress(Progress(step, epoch, *figures))
        self._stats.check(step)

    def _save(self, step: int) -> None:
        position = self.start.position + (step - self.start.step) * self.settings.global_batch
        now = {"step": step, "position": position, "bad_images": tuple(self.meter.bad_images)}
        self.saver.save(self.start.model_copy(update=now))

    def _validates_at(self, step: int) -> bool:
        return self.score_sets is not None and self.schedule.falls_on(step, self.schedule.val_every)

    def _validate_and_keep_best(self, step: int, *, saved: bool) -> None:
        score = self.validate(step)
        if not saved and (self.owes_validation or self.saver.is_best(score)):
            self._save(step)
        self.saver.rate(step, score)


@dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, mean: float | None, count: int) -> None:
        if mean is not None:
            self.total += mean * count
            self.count += count

    def take(self) -> float | None:
        mean = self.total / self.count if self.count else None
        self.total, self.count = 0.0, 0
        return mean


class StatsReader:
    """Reads the engine's statistics often enough to catch divergence, whatever `log_every` is.

    A reading waits for the device, so one is due only at the first step that could hit the limit.
    """

    def __init__(self, engine: Engine, step: int) -> None:
        self._engine = engine
        self._read_at, self._due = step, step + MOST_SKIPPED_IN_A_ROW
        self._loss, self._teacher_loss = _Mean(), _Mean()
        self._skipped, self._in_a_row = 0, 0

    def diverged(self, step: int) -> bool:
        """All ranks call this after each step."""
        if step >= self._due and step > self._read_at:
            self._read(step)
        return self._in_a_row >= MOST_SKIPPED_IN_A_ROW

    def take(self, step: int) -> StepStats:
        """What happened since the last one that was taken."""
        if step > self._read_at:
            self._read(step)
        skipped, self._skipped = self._skipped, 0
        return StepStats(self._loss.take(), skipped, self._in_a_row, self._teacher_loss.take())

    def check(self, step: int) -> None:
        if self.diverged(step):
            raise JobError(
                f"{self._in_a_row} steps in a row were not finite, from step "
                f"{step - self._in_a_row + 1} to step {step}. They changed nothing, and the "
                "checkpoints are sound. Try a lower lr, a warm-up, clip_grad_norm=5 or "
                "precision=fp32."
            )

    def _read(self, step: int) -> None:
        stats = self._engine.read_stats()
        applied = step - self._read_at - stats.skipped
        self._loss.add(stats.loss, applied)
        self._teacher_loss.add(stats.teacher_loss, applied)
        self._skipped += stats.skipped
        self._in_a_row = stats.skipped_in_a_row
        self._read_at, self._due = step, step + MOST_SKIPPED_IN_A_ROW - self._in_a_row


class Profiler:
    """A run that resumes or stops inside the window traces the part that it takes."""

    def __init__(self, engine: Engine, steps: range, run_folder: Path, rank: int) -> None:
        self._engine, self._steps = engine, steps
        self._folder, self._rank = run_folder / PROFILE, rank
        self._tracing: ExitStack | None = None

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step in self._steps and self._tracing is None:
            path = self._folder / f"steps-{step}-{self._steps[-1]}-rank-{self._rank}.json"
            self._tracing = ExitStack()
            self._tracing.enter_context(self._engine.trace(path))
        yield
        if step + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        if self._tracing is not None:
            self._tracing.close()
