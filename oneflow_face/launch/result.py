"""How a job ended. Ranks tell their node, and nodes tell each other and the launcher."""

import json
import signal
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from oneflow_face.errors import JobError, RankLostError, UserError

STOPPED_STATUS = 128 + signal.SIGTERM
"""This is a shell's status for SIGTERM, so scripts and schedulers see an unfinished run."""


class StoppedError(JobError):
    """The job was asked to stop, and did so without a result."""


_ERRORS = {"mistake": UserError, "lost": RankLostError, "stopped": StoppedError, "failed": JobError}


@dataclass(frozen=True)
class JobResult:
    kind: Literal["done", "mistake", "lost", "stopped", "failed"]
    """Only `lost` is worth a restart."""
    message: str = ""
    value: dict[str, Any] = field(default_factory=dict)
    """What rank 0 returned. A job that saved and left early has `"outcome": "stopped"`.

    After a failure, it is whatever partial result the job had.
    """

    @classmethod
    def from_error(cls, error: UserError | JobError) -> "JobResult":
        kind: Any = next(kind for kind, type_ in _ERRORS.items() if isinstance(error, type_))
        return cls(kind, str(error))

    @classmethod
    def from_json(cls, text: str | bytes) -> "JobResult":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def status(self) -> int:
        if "stopped" in (self.kind, self.value.get("outcome")):
            return STOPPED_STATUS
        if not all(check["ok"] for check in self.value.get("checks", ())):
            return 1
        return {"done": 0, "mistake": 2}.get(self.kind, 1)

    def unwrap(self) -> dict[str, Any]:
        """Return the value, or raise the failure."""
        if self.kind != "done":
            raise _ERRORS[self.kind](self.message)
        return self.value


STOPPED_EARLY = JobResult("stopped", "stopped, with nothing to save.")
ABANDONED = JobResult("stopped", "stopped without saving. Earlier checkpoints are intact.")


def grace_period_exceeded(grace_period: float) -> JobResult:
    return JobResult(
        "failed",
        f"the job did not save and stop within {grace_period:g} s (grace_period). "
        "Its earlier checkpoints are intact.",
    )
