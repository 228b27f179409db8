"""What the loop tells its reporters. They run on rank 0 only."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneflow_face.config.settings import Settings
from oneflow_face.evaluation.interface import Score

Outcome = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class Run:
    settings: Settings
    folder: Path
    start_step: int
    """Steps already taken: 0, or the step of the checkpoint that was resumed."""
    last_step: int
    """The step at which this run is to stop."""
    steps_per_epoch: int


@dataclass(frozen=True)
class Progress:
    """The figures of the steps since the last report."""

    step: int
    epoch: float
    loss: float | None
    """None if every one of those steps was skipped."""
    lr: float
    images_per_s: float
    data_wait: float
    """The share of the time, from 0 to 1, that the slowest rank's device waited for data."""
    skipped: int
    teacher_loss: float | None = None
    """The mean cosine distance to the teacher, if there is one."""
    grad_norm: float | None = None
    """The mean norm of the backbone's gradient, before clipping. It is 0 while that is frozen."""
    accuracy: float | None = None
    """The share of images whose own centre is the nearest of those that their step used."""


class Reporter:
    """This base class ignores every event. A subclass overrides the events that it reports."""

    def progress(self, progress: Progress) -> None: ...

    def validation(self, step: int, scores: Mapping[str, Score]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...
