"""What ranks seldom have to tell each other: a request to stop, a failure, a warning, a bad image.

A rank that has news votes in its next step. Only then do the ranks meet on the control plane.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext

log = logging.getLogger(__name__)


class _Report(NamedTuple):
    """What one rank tells rank 0."""

    stop_requested: bool
    resized: int
    bad_images: Sequence[str]
    warnings: Sequence[str]
    failure: str | None


class News:
    """Keeps a rank's news until the next exchange. Rank 0 also keeps the whole job's totals."""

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
        self._resized = self._own_resized = 0
        self._own_bad_images: list[str] = []

    def note(self, batch: Batch) -> None:
        self._own_resized += batch.resized
        self._own_bad_images += batch.problems
        self.failure = self.failure or batch.failure

    def has_any(self) -> bool:
        """Return whether this rank has news that calls for an exchange."""
        context = self._context
        return bool(
            context.stop.is_set() or context.warnings or self._own_bad_images or self.failure
        )

    def exchange(self) -> bool:
        """Tell rank 0, and return whether all must save and stop. All ranks call this together."""
        context = self._context
        own = _Report(
            stop_requested=context.stop.is_set(),
            resized=self._own_resized,
            bad_images=self._own_bad_images,
            # Other threads may append a warning meanwhile.
            warnings=[context.warnings.pop(0) for _ in range(len(context.warnings))],
            failure=self.failure,
        )
        self._own_resized, self._own_bad_images = 0, []
        stop_requested, self.failure = context.group.all_reduce_object(own, self._combine)
        return stop_requested or self.failure is not None

    def log_totals(self) -> None:
        if self.bad_images:
            log.warning("%d unreadable image(s) were left out.", len(self.bad_images))
        if self._resized:
            size = self._settings.image_size
            log.info("Images were resized to %d pixels %d times.", size, self._resized)

    def _combine(self, fields: list[Any]) -> tuple[bool, str | None]:
        """Log and count all ranks' news, and return whether one asked to stop, and any failure."""
        ranks = list(map(_Report._make, fields))
        self._resized += sum(rank.resized for rank in ranks)
        self._log_warnings([rank.warnings for rank in ranks])
        for problem in (problem for rank in ranks for problem in rank.bad_images):
            self._count_bad_image(problem)
        failures = filter(None, [self.failure, *(rank.failure for rank in ranks)])
        return any(rank.stop_requested for rank in ranks), next(failures, None)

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
