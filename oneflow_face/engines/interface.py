"""What the rest of the program needs from a framework. Only NumPy arrays cross this interface."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from oneflow_face.data.loader.loader import Batch
from oneflow_face.engines.data_wait import DataWait
from oneflow_face.engines.phases import Phases
from oneflow_face.models.spec import ModelSpec

Arrays = dict[str, np.ndarray]

# fp16's loss scale halves when a gradient overflows, and doubles after a period with no overflow.
FIRST_LOSS_SCALE, LARGEST_LOSS_SCALE, LOSS_SCALE_PERIOD = 2.0**12, 2.0**24, 2000


@dataclass(frozen=True)
class Rates:
    """The schedule's values for one step."""

    lr: float
    head_lr: float
    margin: float = 1.0
    """The share of the margins that applies, from 0 to 1."""
    backbone_frozen: bool = False


@dataclass(frozen=True)
class StepStats:
    """What happened since the last reading. It is the same on every rank."""

    loss: float | None
    """The mean over the steps that were applied; None if all were skipped."""
    skipped: int
    """The number of steps that were not finite, and so changed nothing."""
    skipped_in_a_row: int
    """The longest run of skipped steps, which may have begun before the last reading.

    A step that only lowers the loss scale does not count.
    """
    teacher_loss: float | None = None
    """The mean cosine distance to the teacher, which `loss` does not include."""
    grad_norm: float | None = None
    """The mean norm of the backbone's gradient, before clipping."""
    accuracy: float | None = None
    """The share of images whose own centre was the nearest of those that their step used."""


@dataclass(frozen=True, eq=False)
class Teacher:
    """A model whose embeddings the backbone learns to give."""

    image_size: int
    embedding_size: int
    checksum: str
    """It identifies the model, wherever its file lies."""
    model: tuple[ModelSpec, Arrays] | Callable[[np.ndarray], np.ndarray]
    """A backbone that the engine builds, or a function like `Engine.embed` that the host runs."""
    parameters: int = 0
    widest: int = 0
    """The size of one image's largest activation, if `model` is a function."""


class Engine(Protocol):
    """One rank's backbone, shard of the head and optimiser.

    The optimiser is SGD with OneFlow's velocity, which includes the learning rate:
    `v = momentum * v + lr * (g + l2 * w)`, then `w = w - v - lr * decoupled * w`.

    AdamW keeps its first moment as `velocity`, and adds `variance` and a count of `updates`.

    All ranks call `step`, `read_stats`, the `statistics` methods and the `load` methods together.
    The other methods involve no other rank.
    """

    description: str
    """The log's line about the framework, device, precision and mode."""
    phases: Phases
    data_wait: DataWait

    def step(self, batch: Batch, rates: Rates, vote: bool = False) -> None:
        """Take one optimiser step, without waiting for the device.

        `vote` says that this rank has news for the others. It rides on a collective of the step.
        """

    def any_voted(self) -> bool:
        """Return whether any rank voted, which is the same on all. Call it once after each step.

        A GPU answers for the step before, as the host must not wait for the latest.
        """

    def seconds_held_up(self) -> float:
        """Return the time that this rank has spent waiting for other ranks, in all."""

    def read_stats(self) -> StepStats:
        """Wait for the device, return the statistics since the last call, and reset them."""

    def broadcast_statistics(self) -> None:
        """Give every rank the BatchNorm statistics of rank 0."""

    def measure_statistics(self, batches: Iterable[np.ndarray]) -> None:
        """Replace the BatchNorm statistics by their mean over these batches of images."""

    def embed(self, images: np.ndarray) -> np.ndarray:
        """Embed uint8 RGB (n, size, size, 3) in eval mode, as raw float32 (n, width)."""

    def weights(self) -> Arrays:
        """Copy the backbone's state dict."""

    def load_weights(self, weights: Arrays) -> None: ...

    def optimiser_state(self) -> Arrays:
        """Copy the backbone's `velocity.<parameter>` arrays, and the engine's own scalars."""

    def load_optimiser_state(self, state: Arrays) -> None:
        """Load what `optimiser_state` gave, and ignore another engine's scalars."""

    def rows(self, start: int, stop: int) -> Arrays:
        """Copy `centres` and `velocity` for the class ids from `start` up to `stop`.

        A class's sub-centres lie side by side in its row. bf16 comes as uint16.
        """

    def load_rows(self, start: int, rows: Arrays) -> None:
        """Set rows of this rank's shard, from class id `start` on. They may be fp32 or bf16.

        Unlike the other `load` methods it involves no other rank, and `velocity` may be absent.
        """

    def freeze_rows(self, start: int, frozen: np.ndarray) -> None:
        """Stop updating the classes that `frozen` marks. Its first entry is class `start`."""

    def trace(self, path: Path) -> AbstractContextManager[None]:
        """Profile the steps taken inside the block, and write a Chrome trace."""

    def close(self) -> None: ...
