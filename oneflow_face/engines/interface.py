"""What the rest of the program needs from a framework. Only NumPy arrays cross this interface."""

from collections.abc import Callable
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

# fp16's loss scale halves when a gradient overflows, and doubles after so many good steps in a row.
FIRST_LOSS_SCALE, LARGEST_LOSS_SCALE, LOSS_SCALE_PERIOD = 2.0**12, 2.0**24, 2000


@dataclass(frozen=True)
class Rates:
    """What the schedule says for one step."""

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
    """Steps that were not finite, and changed nothing."""
    skipped_in_a_row: int
    """The longest run of those, with any that precede the reading. Loss-scale back-off aside."""
    teacher_loss: float | None = None
    """The mean cosine distance to the teacher, which `loss` does not include."""


@dataclass(frozen=True, eq=False)
class Teacher:
    """A model whose embeddings the backbone learns to give."""

    image_size: int
    embedding_size: int
    checksum: str
    """Equal for the same model, wherever its file lies."""
    model: tuple[ModelSpec, Arrays] | Callable[[np.ndarray], np.ndarray]
    """A backbone that the engine builds, or a function like `Engine.embed` that the host runs."""
    parameters: int = 0
    widest: int = 0
    """Values in that function's largest activation, for one image. A backbone's are traced."""


class Engine(Protocol):
    """One rank's backbone, shard of the head and optimiser.

    The optimiser is SGD with OneFlow's velocity, which includes the learning rate:
    `v = momentum * v + lr * (g + l2 * w)`, then `w = w - v - lr * decoupled * w`.

    AdamW keeps its first moment as `velocity`, and adds `variance` and a count of `updates`.

    All ranks call `step`, `read_stats`, `broadcast_statistics` and the `load` methods together. The
    other methods involve no other rank.
    """

    description: str
    """Framework, device, precision and mode, for the log."""
    phases: Phases
    data_wait: DataWait

    def step(self, batch: Batch, rates: Rates) -> None:
        """Take one optimiser step, without waiting for the device."""

    def read_stats(self) -> StepStats:
        """Wait for the device, and start counting anew."""

    def broadcast_statistics(self) -> None:
        """Give every rank the BatchNorm statistics of rank 0."""

    def embed(self, images: np.ndarray) -> np.ndarray:
        """uint8 RGB (n, size, size, 3) to raw float32 embeddings (n, width), in eval mode."""

    def weights(self) -> Arrays:
        """A copy of the backbone's state dict."""

    def load_weights(self, weights: Arrays) -> None: ...

    def optimiser_state(self) -> Arrays:
        """A copy of `velocity.<parameter>` for the backbone, and any scalars of the engine's."""

    def load_optimiser_state(self, state: Arrays) -> None:
        """Scalars of another engine's are passed over."""

    def rows(self, start: int, stop: int) -> Arrays:
        """A copy of `centres` and `velocity` for those class ids.

        A class's sub-centres lie side by side in its row. bf16 comes as uint16.
        """

    def load_rows(self, start: int, rows: Arrays) -> None:
        """Set rows of this rank's shard, from class id `start` on. Either storage is taken.

        Unlike the other `load` methods it involves no other rank, and `velocity` may be absent.
        """

    def freeze_rows(self, start: int, frozen: np.ndarray) -> None:
        """Hold still the classes of this rank's shard that `frozen` marks, from id `start` on."""

    def trace(self, path: Path) -> AbstractContextManager[None]:
        """Profile the steps taken inside the block, and write a Chrome trace."""

    def close(self) -> None: ...
