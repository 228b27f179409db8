"""The control-plane all-gather that follows every step, and the figures that it gives."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext

log = logging.getLogger(__name__)


class RankStatus(NamedTuple):
    """What one rank tells the others after a step."""

    stop_requested: bool
    data_wait: float
    resized: int
    bad_images: Sequence[str]
    warnings: Sequence[str]
    failure: str | None


class Meter:
    """Tracks the job's speed, its wait for data and its unreadable images, over all ranks."""

    def __init__(
        self,
        settings: Settings,
        context: RankContext,
        bad_images: Iterable[str] = (),
        dataset_size: int = 0,
    ) -> None:
        self._settings, self._context = settings, context
        limit = settings.max_bad_images
        # Unless the user has set it, the limit is 5% of the dataset, but from 3 to 100.
        self._most_bad = min(max(dataset_size // 20, 3), 100) if limit is None else limit
        self.bad_images = dict.fromkeys(bad_images)
        """One message for each unreadable image, in the order in which they were met."""
        self.failure: str | None = None
        """If this is set, the job saves and then fails with this message."""
        self.resized = 0
        self.restart()

    def restart(self) -> None:
        """Begin a new timing interval, so that a save or a validation does not count."""
        self._since, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def all_gather_status(self, batch: Batch, data_wait: float = 0.0) -> bool:
        """Exchange every rank's status after a step, and return whether all must save and stop.

        `data_wait` is the seconds for which this rank's device waited for the batch.
        """
        context = self._context
        own = RankStatus(
            stop_requested=context.stop.is_set(),
            data_wait=data_wait,
            resized=batch.resized,
            bad_images=batch.problems,
            # Other threads may append a warning meanwhile.
            warnings=[context.warnings.pop(0) for _ in range(len(context.warnings))],
            failure=batch.failure,
        )
        ranks = [RankStatus._make(fields) for fields in context.group.all_gather_object(own)]
        context.beat()
        self._steps += 1
        self._waited += max(rank.data_wait for rank in ranks)
        self.resized += sum(rank.resized for rank in ranks)
        if context.rank == 0:
            self._log_warnings([rank.warnings for rank in ranks])
        for problem in (problem for rank in ranks for problem in rank.bad_images):
            self._count_bad_image(problem)
        self.failure = self.failure or next((rank.failure for rank in ranks if rank.failure), None)
        return self.failure is not None or any(rank.stop_requested for rank in ranks)

    def speed(self) -> tuple[float, float]:
        """Return the interval's images per second, and its share of waiting for data."""
        seconds = time.perf_counter() - self._since
        return self._steps * self._settings.global_batch / seconds, min(self._waited / seconds, 1)

    def log_totals(self) -> None:
        if self.bad_images:
            log.warning("%d unreadable image(s) were left out.", len(self.bad_images))
        if self.resized:
            size = self._settings.image_size
            log.info("Images were resized to %d pixels %d times.", size, self.resized)

    def _log_warnings(self, warnings: Sequence[Sequence[str]]) -> None:
        """Log once each warning that another rank has, and that rank 0 does not."""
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
