"""One figure of a set, as the terminal and the report show it."""

import re
from dataclasses import dataclass

from oneflow_face.evaluation.stats.intervals import NO_INTERVAL, Estimate, show


@dataclass(frozen=True)
class Figure:
    key: str
    """The figure's name in the JSON."""
    estimate: Estimate | None = None
    threshold: float | None = None
    """The cosine at which the figure is taken."""
    note: str | None = None
    """The reason why there is no estimate."""
    counts: tuple[int, int] | None = None
    """For an error rate at the user's threshold, the numbers of errors and of pairs."""

    @property
    def value(self) -> float | None:
        return self.estimate.value if self.estimate else None

    @property
    def shown(self) -> str | None:
        return show(self.estimate.value, self.estimate.interval()) if self.estimate else None

    @property
    def remark(self) -> str | None:
        return NO_INTERVAL if self.estimate and not self.estimate.margins else self.note


def title(key: str) -> str:
    """Write `tar_at_far_0.01` as TAR at FAR 0.01, and `rank1` as Rank-1."""
    words = re.sub(r"^(rank|top)(?=\d)", r"\1-", key).replace("_", " ").capitalize()
    return re.sub(r"(?i)\b(tar|far|frr|fnir|fpir|eer|auc)\b", lambda word: word[0].upper(), words)
