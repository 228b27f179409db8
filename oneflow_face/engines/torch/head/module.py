"""The sharded head as an `nn.Module`, for a training loop of your own."""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from oneflow_face.data.loader.shard import sample_rows, shard_of
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.tiling import tiling
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.head import Head, Pending
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.rounding import rounding_seed
from oneflow_face.engines.torch.optimisers import SGD

_FACTOR_IGNORED = (
    "PartialFC's loss was multiplied by a factor before backward, and its centres ignore that. "
    "step(lr, loss_scale=1) makes them follow it; with a loss scaler, give the scaler's scale."
)


class PartialFC(nn.Module):
    """A margin softmax that is split by class over the default process group, if there is one.

        loss = head(backbone(images), labels)
        loss.backward()
        optimiser.step()  # the backbone's
        head.step(lr)

    The head is its own optimiser, and has no parameters. Do not wrap it in DDP. Its gradient suits
    DDP's averaging of the backbone. `state_dict()` holds this rank's shard. Every rank gives
    `batch_size` embeddings in each call.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        batch_size: int,
        *,
        sample_rate: float = 1.0,
        scale: float = 64.0,
        margins: tuple[float, float, float] = (1.0, 0.5, 0.0),
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        storage: torch.dtype = torch.float32,
        graph: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._collectives = Collectives(dist.group.WORLD if dist.is_initialized() else None)
        if num_classes < self._collectives.size or not 0 < sample_rate <= 1:
            raise ValueError("each rank needs a class, and sample_rate must be in (0, 1]")
        self._hardware = Hardware(torch.device(device), dtype, graph)
        self._num_classes, self._sample_rate, self._seed = num_classes, sample_rate, seed
        shard = shard_of(num_classes, self._collectives.rank, self._collectives.size)
        self.classes = range(shard.start, shard.stop)
        """The class ids of the rows of `centres`."""
        sizes = shard.budget(sample_rate), batch_size * self._collectives.size, embedding_size
        self._head = Head(
            shard,
            embedding_size,
            margin=Margin(scale, *margins),
            optimiser=SGD(momentum, weight_decay),
            tiling=tiling(*sizes, self._hardware.device.type, dtype.itemsize),
            hardware=self._hardware,
            collectives=self._collectives,
            storage=storage,
        )
        self.centres: Tensor = nn.Buffer(self._head.centres[:-1])
        self.velocity: Tensor = nn.Buffer(self._head.state["velocity"][:-1])
        self.steps: Tensor = nn.Buffer(torch.zeros((), dtype=torch.int64))
        for first, block in initial_centres(shard, embedding_size, seed):
            self.centres[first - shard.start :][: len(block)] = torch.from_numpy(block)
        self._pending: tuple[Pending, Tensor, list[Tensor]] | None = None
        self._warned = False

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over all ranks' samples."""
        if self.centres.data_ptr() != self._head.centres.data_ptr():
            raise RuntimeError("a PartialFC cannot be moved or cast; give device= when making it")
        if self._pending and torch.is_grad_enabled():
            raise RuntimeError("call step(lr) after each forward pass that is trained on")
        labels = self._collectives.gather(labels.to(embeddings.device, torch.int64)).flatten()
        on_host = labels.cpu().numpy()
        if on_host.min() < 0 or on_host.max() >= self._num_classes:
            raise ValueError(f"labels must be from 0 to {self._num_classes - 1}")
        place = self._seed, int(self.steps) + 1
        rows, _ = sample_rows(self._head.shard, on_host, self._sample_rate, *place)
        ones = torch.ones(len(embeddings), device=embeddings.device)
        with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
            samples = embeddings.detach(), ones, labels, self._head.upload_rows(rows)
            loss, gradient, pending = self._head.forward(*samples, ones[0])
        loss = _KnownGradient.apply(embeddings, loss, gradient * self._collectives.size)
        if torch.is_grad_enabled():
            factors: list[Tensor] = []
            self._pending = pending, loss.isfinite(), factors
            if loss.requires_grad:
                loss.register_hook(factors.append)
        return loss

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float | None = None) -> None:
        """Update the rows that the last forward pass used, unless its loss was not finite.

        With `loss_scale`, their gradient is that of what went backward, divided by `loss_scale`.
        Without, it is that of the loss itself, whatever the loss was multiplied by.
        """
        if self._pending is None:
            raise RuntimeError("step(lr) needs a forward pass before it")
        pending, finite, factors = self._pending
        if loss_scale is not None:
            if not (factors and 0 < loss_scale < math.inf):
                raise ValueError("loss_scale must be above 0, and needs backward() before step()")
            factor = self._collectives.gather(torch.stack(factors).sum() / loss_scale).mean()
            pending, finite = pending.scaled(factor), finite & factor.isfinite()
        elif factors and not self._warned and sum(factors) != 1:
            self._warned = True
            warnings.warn(_FACTOR_IGNORED, stacklevel=3)
        self._pending = None
        self.steps += 1
        seed = rounding_seed(self._seed, int(self.steps), self._head.shard)
        upload = self._hardware.upload
        with torch.autocast(self._hardware.device.type, enabled=False):
            self._head.update(pending, upload(np.array(lr, np.float32)), finite, upload(seed))


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embeddings: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * outer[0], None, None
