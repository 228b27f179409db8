"""The engine's tallies, read often enough to catch divergence, whatever `log_every` is."""

from oneflow_face.engines.interface import Engine, StepStats
from oneflow_face.errors import JobError

MOST_SKIPPED_IN_A_ROW = 20


class StatsReader:
    """A reading waits for the device. One is due at the first step that could hit the limit."""

    def __init__(self, engine: Engine, step: int) -> None:
        self._engine = engine
        self._read_at, self._due = step, step + MOST_SKIPPED_IN_A_ROW
        self._loss_sum, self._applied, self._skipped, self._in_a_row = 0.0, 0, 0, 0

    def diverged(self, step: int) -> bool:
        """All ranks call this after each step."""
        if step >= self._due and step > self._read_at:
            self._read(step)
        return self._in_a_row >= MOST_SKIPPED_IN_A_ROW

    def take(self, step: int) -> StepStats:
        """What happened since the last one that was taken."""
        if step > self._read_at:
            self._read(step)
        loss = self._loss_sum / self._applied if self._applied else None
        stats = StepStats(loss, self._skipped, self._in_a_row)
        self._loss_sum, self._applied, self._skipped = 0.0, 0, 0
        return stats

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
        self._loss_sum += (stats.loss or 0) * applied
        self._applied += applied
        self._skipped += stats.skipped
        self._in_a_row = stats.skipped_in_a_row
        self._read_at, self._due = step, step + MOST_SKIPPED_IN_A_ROW - self._in_a_row
