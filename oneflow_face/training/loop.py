"""The training loop: load a batch, take a step, and at intervals report, save and validate.

Every rank runs the same loop and takes the same branches. Tensors cross the data plane (NCCL or
gloo) only inside the engine. The loop's own collectives use the control plane (`context.group`):

- An ordinary step has none. The ranks meet only after a rank has voted: `News.exchange`.
- A report gathers each rank's timings: `Meter.speed`.
- A save gathers its files' checksums, and broadcasts the outcome: `Saver._write`.
- A validation collects embeddings on rank 0, and broadcasts the mean score: `Loop.validate`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Engine, StepStats
from oneflow_face.errors import JobError
from oneflow_face.evaluation.interface import Score, ScoringFailedError, ScoringStoppedError
from oneflow_face.launch.result import STOPPED_EARLY, StoppedError
from oneflow_face.system.store import Store
from oneflow_face.training.meter import Meter
from oneflow_face.training.news import News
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
    news: News
    saver: Saver
    reporter: Reporter
    score_sets: Callable[[], Mapping[str, Score]] | None
    start: Manifest
    """The run's state before this job's first step."""
    refresh_bn: Callable[[], None] | None = None
    """It runs after the run's last step, before that is saved and validated."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """The scores of the latest validation. Only rank 0 has them."""
    owes_validation: bool = False
    """True while the latest step is due to be validated. After a stop, the resumed job does it."""

    def __post_init__(self) -> None:
        self._stats = StatsReader(self.engine, self.start.step)
        steps = self.schedule.profiled_steps()
        self._profiler = Profiler(self.engine, steps, self.saver.store, self.context.rank)

    def run(self, batches: Iterator[Batch]) -> int:
        """Train until the last step or a request to stop, and return the step reached."""
        schedule, step, stopping = self.schedule, self.start.step, False
        if step and self._validates_at(step):  # The earlier job may not have scored this step.
            self._validate_and_keep_best(step, saved=True)
        self.meter.restart()
        with closing(self._profiler):
            while step < schedule.last_step and not stopping:
                step += 1
                has_news = self._take_step(step, batches)
                saving = schedule.falls_on(step, schedule.checkpoint_every)
                self.owes_validation = self._validates_at(step)
                stopping = (has_news or saving or self.owes_validation) and self.news.exchange()
                saving = saving or stopping
                if step == schedule.total_steps and self.refresh_bn:
                    self.refresh_bn()
                validating = self.owes_validation and not stopping
                reporting = step % self.settings.log_every == 0 or self._stats.diverged(step)
                if reporting or saving or validating:
                    self._report(step)
                    if saving:  # Save first, so that a crash in a long validation loses no work.
                        self._save(step)
                    if validating:
                        self._validate_and_keep_best(step, saved=saving)
                        stopping = self.owes_validation
                    self.meter.restart()
        return step

    def validate(self, step: int) -> float | None:
        """Score the validation sets, and broadcast the mean of their headline figures.

        The result is None if there are no sets, if the validation was cut short, or if any
        embedding was not finite. Such a step is never the best.
        """
        if self.score_sets is None:
            return None
        self.engine.broadcast_statistics()
        try:
            self.scores = self.score_sets()
        except ScoringFailedError as error:
            if not self.context.has_progress:
                raise
            self.news.failure = str(error)
            return None
        except ScoringStoppedError:
            if not self.context.has_progress:
                raise StoppedError(STOPPED_EARLY.message) from None
            log.info("Leaving the validation of step %d, which resume=True makes up.", step)
            return None
        self.owes_validation = False
        self.reporter.validation(step, self.scores)
        headlines = [score.headline for score in self.scores.values()]
        diverged = any(score.health.not_finite for score in self.scores.values())
        mean = fmean(headlines) if headlines and not diverged else None
        return self.context.group.broadcast_object(mean)

    def _take_step(self, step: int, batches: Iterator[Batch]) -> bool:
        """Take one step, and return whether any rank has news."""
        first = step == self.start.step + 1
        self.context.expects_slow_work = first or self.schedule.changes_graph(step)
        with self._profiler.around(step):
            with self.engine.data_wait.measuring(), self.engine.phases("data"):
                batch = next(batches)
            self.news.note(batch)
            self.engine.step(batch, self.schedule.rates(step), vote=self.news.has_any())
        self.meter.count_step(self.engine.data_wait.seconds())
        self.context.beat()
        self.context.has_progress = True
        return self.engine.any_voted() if self.context.size > 1 else self.news.has_any()

    def _report(self, step: int) -> None:
        stats, (speed, wait) = self._stats.take(step), self.meter.speed()
        progress = Progress(
            step=step,
            epoch=self.schedule.epoch(step),
            loss=stats.loss,
            lr=self.schedule.rates(step).lr,
            images_per_s=speed,
            data_wait=wait,
            skipped=stats.skipped,
            teacher_loss=stats.teacher_loss,
            grad_norm=stats.grad_norm,
            accuracy=stats.accuracy,
        )
        self.reporter.progress(progress)
        self._stats.raise_if_diverged(step)

    def _save(self, step: int) -> None:
        position = self.start.position + (step - self.start.step) * self.settings.global_batch
        now = {"step": step, "position": position, "bad_images": tuple(self.news.bad_images)}
        self.saver.save(self.start.model_copy(update=now))

    def _validates_at(self, step: int) -> bool:
        return self.score_sets is not None and self.schedule.falls_on(step, self.schedule.val_every)

    def _validate_and_keep_best(self, step: int, *, saved: bool) -> None:
        score = self.validate(step)
        if not saved and (self.owes_validation or self.saver.is_best(score)):
            self._save(step)
        self.saver.record_score(step, score)


class StatsReader:
    """Reads the engine's statistics often enough to catch divergence, whatever `log_every` is.

    A reading waits for the device. So between reports, it reads only at the first step at which
    `MOST_SKIPPED_IN_A_ROW` steps in a row could have been skipped.
    """

    def __init__(self, engine: Engine, step: int) -> None:
        self._engine = engine
        self._read_at = step
        self._in_a_row = 0
        self._readings: list[tuple[StepStats, int]] = []
        """The readings since the last `take`, each with its number of applied steps."""

    def diverged(self, step: int) -> bool:
        """Return whether too many steps in a row were skipped. All ranks call this together."""
        unread = step - self._read_at
        if unread > 0 and self._in_a_row + unread >= MOST_SKIPPED_IN_A_ROW:
            self._read(step)
        return self._in_a_row >= MOST_SKIPPED_IN_A_ROW

    def take(self, step: int) -> StepStats:
        """Return the statistics of the steps since the last call."""
        if step > self._read_at:
            self._read(step)
        readings, self._readings = self._readings, []
        return StepStats(
            loss=_weighted_mean((stats.loss, steps) for stats, steps in readings),
            skipped=sum(stats.skipped for stats, _ in readings),
            skipped_in_a_row=self._in_a_row,
            teacher_loss=_weighted_mean((stats.teacher_loss, steps) for stats, steps in readings),
            grad_norm=_weighted_mean((stats.grad_norm, steps) for stats, steps in readings),
            accuracy=_weighted_mean((stats.accuracy, steps) for stats, steps in readings),
        )

    def raise_if_diverged(self, step: int) -> None:
        if self.diverged(step):
            raise JobError(
                f"{self._in_a_row} steps in a row were not finite, from step "
                f"{step - self._in_a_row + 1} to step {step}. They changed nothing, and the "
                "checkpoints are sound. Try a lower lr, a warm-up, clip_grad_norm=5 or "
                "precision=fp32."
            )

    def _read(self, step: int) -> None:
        stats = self._engine.read_stats()
        self._readings.append((stats, step - self._read_at - stats.skipped))
        self._in_a_row = stats.skipped_in_a_row
        self._read_at = step


def _weighted_mean(means: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(mean, count) for mean, count in means if mean is not None and count]
    return sum(mean * n for mean, n in known) / sum(n for _, n in known) if known else None


class Profiler:
    """Traces a range of steps. A job that resumes or stops inside it traces only its own steps."""

    def __init__(self, engine: Engine, steps: range, store: Store, rank: int) -> None:
        self._engine, self._steps = engine, steps
        self._store, self._rank = store, rank
        self._tracing, self._started = ExitStack(), False

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._started:
            name = f"{PROFILE}/steps-{step}-{self._steps[-1]}-rank-{self._rank}.json"
            path = self._tracing.enter_context(self._store.writing_locally(name))
            self._started = True
            self._tracing.enter_context(self._engine.trace(path))
        yield
        if step + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        self._tracing.close()
