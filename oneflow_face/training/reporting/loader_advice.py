"""Says once when the loader is what limits a run, and what helps."""

import logging

from oneflow_face.config.settings import DataSettings
from oneflow_face.training.reporting.interface import Progress, Reporter, Run

log = logging.getLogger(__name__)

# Waiting counts once it has lasted this many reports and steps; a cold start does not.
HIGH_WAIT = 0.2
LASTING_REPORTS = 3
LASTING_STEPS = 30


class LoaderAdvice(Reporter):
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
