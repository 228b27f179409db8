"""What the ranks tell each other after every step, and the figures that come of it."""

import logging
import time
from collections.abc import Iterable, Sequence

from oneflow_face.config.settings import DataSettings, Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext

log = logging.getLogger(__name__)


def most_bad_images(settings: DataSettings, dataset_size: int) -> int:
    """Unless the user has set it, the limit is 5% of the dataset, but from 3 to 100."""
    if settings.max_bad_images is not None:
        return settings.max_bad_images
    return min(max(dataset_size // 20, 3), 100)


class Meter:
    def __init__(
        self,
        settings: Settings,
        context: RankContext,
        bad_images: Iterable[str] = (),
        dataset_size: int = 0,
    ) -> None:
        self._settings, self._context = settings, context
        self._most_bad = most_bad_images(settings, dataset_size)
        self.bad_images = dict.fromkeys(bad_images)
        """One message for each unreadable image, in the order in which they were met."""
        self.failure: str | None = None
        """Why the job cannot go on, once it has saved."""
        self.resized = 0
        self.restart()

    def restart(self) -> None:
        """Begin a new interval, leaving out whatever came since the last one."""
        self._since, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def sync(self, batch: Batch, data_wait: float = 0.0) -> bool:
        """All ranks call this after each step. True, on all, if the job must save and stop.

        `data_wait` is the seconds for which this rank's device waited for the batch.
        """
        context = self._context
        unsent = [context.warnings.pop(0) for _ in range(len(context.warnings))]
        own = context.stop.is_set(), data_wait, batch.resized, batch.problems, unsent
        shared = context.group.all_gather_object([*own, batch.failure])
        stops, waits, resized, problems, warnings, failures = zip(*shared, strict=True)
        context.beat()
        self._steps += 1
        self._waited += max(waits)
        self.resized += sum(resized)
        if context.rank == 0:
            self._log_warnings(warnings)
        for problem in (problem for theirs in problems for problem in theirs):
            self._count_bad_image(problem)
        self.failure = self.failure or next(filter(None, failures), None)
        return any(stops) or self.failure is not None

    def speed(self) -> tuple[float, float]:
        """Images per second over the interval, and the share of it spent waiting for data."""
        seconds = time.perf_counter() - self._since
        return self._steps * self._settings.global_batch / seconds, min(self._waited / seconds, 1)

    def log_totals(self) -> None:
        if self.bad_images:
            log.warning("%d unreadable image(s) were left out.", len(self.bad_images))
        if self.resized:
            size = self._settings.image_size
            log.info("Images were resized to %d pixels %d times.", size, self.resized)

    def _log_warnings(self, warnings: Sequence[list[str]]) -> None:
        """Log what only other ranks have warned of, once."""
        seen = set(warnings[0])
        for name, theirs in zip(self._context.group.names, warnings, strict=True):
            for warning in theirs:
                if warning not in seen:
                    seen.add(warning)
                    log.warning("%s: %s", name, warning)

    def _count_bad_image(self, problem: str) -> None:
        if self.failure:
            return
        if problem not in self.bad_images:
            self.bad_images[problem] = None
            log.warning("Leaving out an unreadable image: %s", problem)
        if len(self.bad_images) > self._most_bad:
            self.failure = (
                f"{len(self.bad_images)} images are unreadable, which is over max_bad_images="
                f"{self._most_bad}. The last is {problem.rstrip('.')}. "
                "`inspect --verify` lists them all. Raise the limit, or repair them, and resume."
            )
