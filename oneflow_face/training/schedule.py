"""A run's length, rates and intervals, in steps."""

import logging
import math
from bisect import bisect_left

from oneflow_face.config.settings import ROWWISE_LR, Settings
from oneflow_face.engines.interface import Rates
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_PROFILED_STEPS = 10


class Schedule:
    """The schedule of a job that starts or resumes at `step`, having seen `position` images."""

    def __init__(
        self,
        settings: Settings,
        images: int,
        step: int = 0,
        position: int = 0,
        rowwise_lr: float = ROWWISE_LR,
    ) -> None:
        self._settings = settings
        self.steps_per_epoch = math.ceil(images / settings.global_batch)
        # After a resume with another global batch, epochs go by the images seen and not by steps.
        self._step_offset = round(position / settings.global_batch) - step
        self.total_steps = settings.total_steps or max(self._step_at(settings.num_epoch), 1)
        self.last_step = min(settings.max_steps or self.total_steps, self.total_steps)
        self._batch_factor = settings.global_batch / (
            settings.lr_reference_batch or settings.global_batch
        )
        self.peak_lr = settings.lr * self._batch_factor
        self.peak_head_lr = (settings.head_lr or settings.lr) * self._batch_factor
        if settings.head_optimizer == "rowwise":  # Its rate is an angle, for any batch.
            self.peak_head_lr = settings.head_lr or rowwise_lr
        self._warmup = self._steps_in(settings.warmup_epoch)
        self._boundaries = settings.lr_steps or tuple(map(self._step_at, settings.decay_epoch))
        scales = settings.scales or tuple(0.1 ** (k + 1) for k in range(len(self._boundaries)))
        self._scales = scales if len(scales) > len(self._boundaries) else (1.0, *scales)
        self.checkpoint_every = self._checkpoint_interval()
        self.val_every = settings.val_every or max(self._steps_in(settings.val_every_epochs), 1)
        self._check()

    def epoch(self, step: int) -> float:
        return (step + self._step_offset) / self.steps_per_epoch

    def rates(self, step: int) -> Rates:
        """Return the learning rates and margin share of a step. Steps count from 1."""
        settings, factor = self._settings, self._factor(step)
        margin_steps = self._steps_in(settings.margin_warmup_epoch)
        return Rates(
            lr=settings.lr * (factor * self._batch_factor),
            head_lr=self.peak_head_lr * factor,
            margin=min((step - 1 + self._step_offset) / margin_steps, 1) if margin_steps else 1,
            backbone_frozen=step <= settings.freeze_backbone_steps,
        )

    def falls_on(self, step: int, interval: int) -> bool:
        """Return whether `step` is a multiple of `interval`, or the last step."""
        return step % interval == 0 or step == self.last_step

    def changes_graph(self, step: int) -> bool:
        """Return whether the backbone thaws or the margin's warm-up ends, which may recompile."""
        before, now = self.rates(max(step - 1, 1)), self.rates(step)
        return before.backbone_frozen != now.backbone_frozen or before.margin < now.margin == 1

    def profiled_steps(self) -> range:
        first, last = self._settings.profile_start, self._settings.profile_stop
        if first is None:
            return range(0)
        if self._settings.profile_unit == "epoch":
            steps = range(self._step_at(first - 1) + 1, self._step_at(last or first) + 1)
        else:
            steps = range(first, (last or first + _PROFILED_STEPS - 1) + 1)
        if steps.start > self.last_step:
            log.warning(
                "profile_start=%d is past the last step, %d, so no trace is written.",
                first,
                self.last_step,
            )
        return steps

    def _check(self) -> None:
        settings = self._settings
        if self.last_step > settings.freeze_backbone_steps:
            for problem in settings.single_image_problems():
                raise UserError(problem)
        if settings.lr_schedule == "step" and not self._boundaries:
            log.warning(
                "lr_schedule=step has no boundary, so the learning rate never falls. "
                "Set decay_epoch or lr_steps, or another lr_schedule."
            )

    def _factor(self, step: int) -> float:
        clock, length = step + self._step_offset, self.total_steps + self._step_offset
        rise = min(clock / self._warmup, 1) if self._warmup else 1
        done = max(clock - 1 - self._warmup, 0) / max(length - self._warmup, 1)
        if self._settings.lr_schedule == "polynomial":
            return rise * (1 - done) ** self._settings.lr_power
        if self._settings.lr_schedule == "cosine":
            return rise * (1 + math.cos(math.pi * done)) / 2
        # As in OneFlow, a step counted from 0 that equals a boundary still has the earlier rate.
        return rise * self._scales[bisect_left(self._boundaries, step - 1)]

    def _steps_in(self, epochs: float) -> int:
        return round(epochs * self.steps_per_epoch)

    def _step_at(self, epochs: float) -> int:
        return self._steps_in(epochs) - self._step_offset

    def _checkpoint_interval(self) -> int:
        """Return the steps between saves. An interval longer than the run becomes one epoch."""
        steps, epochs = self._settings.checkpoint_every, self._settings.checkpoint_every_epochs
        interval = steps or max(self._steps_in(epochs), 1)
        if interval <= self.total_steps:
            return interval
        if self.steps_per_epoch < self.total_steps:
            asked = f"checkpoint_every={steps}" if steps else f"checkpoint_every_epochs={epochs:g}"
            log.info("The run ends before %s, so it saves after every epoch.", asked)
        return self.steps_per_epoch
