"""What a job is given on each rank."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from oneflow_face.distributed.group import Group
from oneflow_face.errors import RankLostError

CONNECTION_ADVICE = (
    "Open every port between the nodes, and check NCCL_SOCKET_IFNAME (on CPUs, "
    "GLOO_SOCKET_IFNAME). On GPUs, NCCL_DEBUG=INFO shows the route, and NCCL_P2P_DISABLE=1 or "
    "NCCL_IB_DISABLE=1 avoids one that is broken."
)


@dataclass
class RankContext:
    """One rank's place in a job. `RankContext()` is the only rank of a job of one."""

    group: Group = field(default_factory=Group)
    background: Group = field(default_factory=Group)
    """A second group of the same ranks, which one background thread may use."""
    local_rank: int = 0
    local_size: int = 1
    master_address: str = "127.0.0.1"
    engine_port: int = 0
    """Where rank 0's framework should listen; 0 means any free port."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Set when this rank has been asked to save and exit."""
    has_progress: bool = False
    """Set by a job once it has work to save. Until then, a request to stop ends it at once."""
    beats: int = 0
    """A count of finished work. If it stands still on all ranks, the watchdog reports a hang."""
    expects_slow_work: bool = True
    """On while slow work of unknown length is expected, such as indexing or compiling."""
    launch_id: str = ""
    """The same on rank 0 for every restart of one launch."""
    warnings: list[str] = field(default_factory=list)
    """This rank's warnings that the job has not yet sent to rank 0, which alone prints them."""
    failure_hooks: list[Callable[[str], None]] = field(default_factory=list)
    """Called with the cause, from another thread, just before a failed job's process ends."""
    last_hooks: list[Callable[[], None]] = field(default_factory=list)
    """Called after `failure_hooks`, to send off what those have written."""
    partial_result: dict[str, Any] = field(default_factory=dict)
    """What the job has found so far. It goes with the result if the job fails."""
    trial: tuple[str, float] | None = None
    """What `trying` is running, and since when."""

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def size(self) -> int:
        return self.group.size

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Guard a framework's first contact with the other ranks. All ranks enter together.

        It cannot be interrupted, so the watchdog ends the job if it outlasts `connect_timeout`.
        """
        self.group.barrier()
        self.trial = what, time.monotonic()
        try:
            with self.group.waiting(what):
                yield
        except RuntimeError as error:
            cause = f"{self.group.names[self.rank]}: {what} failed: {str(error).rstrip('.')}."
            raise RankLostError(f"{cause} {CONNECTION_ADVICE}") from error
        finally:
            self.trial = None
