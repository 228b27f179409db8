"""A step that is ready to be timed, with what it is to be compared with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.shard import Shard
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.phases import Phases

Step = Callable[[], object]

_DISTINCT_CENTRES = 4096


def peak_host_bytes() -> int:
    """The most that this process has had resident. getrusage would count its parent's too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


@dataclass(frozen=True)
class Workload:
    description: str
    step: Step
    wait: Step
    """Returns once the device is idle."""
    phases: Phases
    burst: int = 1
    memory: str = "host"
    peak_bytes: Callable[[], int] = peak_host_bytes
    flops: int | None = None
    """In one rank's matrix products and convolutions, per step."""
    peak_flops: Callable[[], float] | None = None
    open_floor: Callable[[], Step] | None = None
    open_baseline: Callable[[], Step] | None = None


def quick_centres(settings: Settings, shard: Shard) -> Iterator[tuple[int, np.ndarray]]:
    """One block of first centres over and over. Drawing millions would outlast the benchmark."""
    width = settings.embedding_size * settings.sub_centres
    _, block = next(initial_centres(Shard(0, _DISTINCT_CENTRES), width, settings.seed))
    for piece in shard.pieces(len(block)):
        yield piece.start, block[: len(piece)]
