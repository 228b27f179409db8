"""The sharded head as an `nn.Module`, for a training loop of your own."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from oneflow_face.distributed.shard import sample_rows, shard_of
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.tiling import tiling
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.head import Head, SavedForUpdate
from oneflow_face.engines.torch.head.margin import Margin, MarginFunction, OwnMargin
from oneflow_face.engines.torch.head.rounding import rounding_seed
from oneflow_face.engines.torch.optimisers import SGD, AdamW, Optimiser, PlainSGD, RowWise


class PartialFC(nn.Module):
    """A margin softmax that is split by class over the default process group, if there is one.

        loss = head(backbone(images), labels)
        loss.backward()
        optimiser.step()  # the backbone's
        head.step(lr)

    The head is its own optimiser, and has no parameters. Do not wrap it in DDP. Its gradient suits
    DDP's averaging of the backbone. `state_dict()` holds this rank's shard. Every rank gives
    `batch_size` embeddings in each call, and makes up to `gradient_acc` calls before it calls
    `step`, or `discard` to drop them.

    Args:
        num_classes: The number of identities, over all ranks.
        embedding_size: The width of an embedding.
        batch_size: The embeddings that each rank gives in one call.
        sample_rate: The share of its centres that a rank uses in a step, positives included.
        scale: The factor from cosines to logits.
        margins: (m1, m2, m3) for cos(m1 * theta + m2) - m3, "adaface", or a function that takes the
            targets' cosines and the embeddings' norms, and returns the cosines with a margin.
        adaface_m: AdaFace's margin.
        adaface_h: How strongly AdaFace's measure of quality follows the norm.
        sub_centres: The centres of each class, of which the nearest counts.
        optimizer: The centres' update rule.
        momentum: SGD's momentum, or AdamW's first beta.
        weight_decay: The decay of the centres that a step uses. "rowwise" has none.
        gradient_acc: The most forward passes in one step.
        device: Where the shard lies. The module cannot be moved later.
        dtype: The precision of the matrix products.
        storage: The precision of the centres and their state: float32 or bfloat16.
        graph: Whether to compile the head.
        seed: It decides the first centres, the sampling and the rounding.

    Raises:
        ValueError: An argument is out of range, or there are fewer classes than ranks.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        batch_size: int,
        *,
        sample_rate: float = 1.0,
        scale: float = 64.0,
        margins: tuple[float, float, float] | MarginFunction | Literal["adaface"] = (1.0, 0.5, 0.0),
        adaface_m: float = 0.4,
        adaface_h: float = 0.333,
        sub_centres: int = 1,
        optimizer: Literal["sgd", "adamw", "rowwise", "plain"] = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        gradient_acc: int = 1,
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
        if min(sub_centres, gradient_acc) < 1:
            raise ValueError("sub_centres and gradient_acc must be at least 1")
        self._hardware = Hardware(torch.device(device), dtype, graph)
        self._num_classes, self._sample_rate, self._seed = num_classes, sample_rate, seed
        shard = shard_of(num_classes, self._collectives.rank, self._collectives.size)
        self.classes = range(shard.start, shard.stop)
        """The class ids of the rows of `centres`."""
        self._batch_size = batch_size
        self._passes, batch = gradient_acc, batch_size * self._collectives.size
        # A step's later passes can bring positives that were not drawn, so places are left free.
        self._places = min((gradient_acc - 1) * batch, len(shard)) if sample_rate < 1 else 0
        tiles = tiling(
            budget=shard.budget(sample_rate) + self._places,
            global_batch=batch * gradient_acc * sub_centres,
            width=embedding_size * sub_centres,
            device=self._hardware.device.type,
            value_bytes=dtype.itemsize,
        )
        optimisers: dict[str, Optimiser] = {
            "sgd": SGD(momentum, weight_decay),
            "adamw": AdamW(momentum, weight_decay=weight_decay),
            "rowwise": RowWise(scale / (batch * gradient_acc)),
            "plain": PlainSGD(weight_decay),
        }
        if optimizer not in optimisers:
            raise ValueError(f"optimizer must be one of {', '.join(optimisers)}")
        self._head = Head(
            shard,
            embedding_size,
            margin=_margin(margins, adaface_m, s=scale, sub_centres=sub_centres),
            optimiser=optimisers[optimizer],
            # Tiles with such places change between passes, so they cannot be computed again.
            tiling=replace(tiles, kept=max(tiles.kept, math.ceil(self._places / tiles.rows))),
            hardware=self._hardware,
            collectives=self._collectives,
            storage=storage,
            adaface_h=adaface_h,
        )
        self.centres: Tensor
        for name, rows in self._head.classes(shard.start, shard.stop).items():
            self.register_buffer(name, rows)
        if margins == "adaface":
            self.register_buffer("norm_statistics", self._head.quality.statistics)
        self.steps: Tensor = nn.Buffer(torch.zeros((), dtype=torch.int64))
        for first, block in initial_centres(shard, embedding_size * sub_centres, seed):
            self.centres[first - shard.start :][: len(block)] = torch.from_numpy(block)
        # It shows whose rows the buffers hold, after `load_state_dict` or a broadcast by DDP.
        self.first_class: Tensor = nn.Buffer(torch.tensor(shard.start))
        self.register_load_state_dict_pre_hook(_check_shard)
        self._pending: list[_Pass] = []

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of the global batch. All ranks call this together.

        Args:
            embeddings: This rank's, of shape (batch_size, embedding_size). They need not be unit
                vectors.
            labels: Their class ids.

        Returns:
            The mean loss over all ranks' samples.

        Raises:
            ValueError: A label is out of range, or the ranks' batches differ in size.
            RuntimeError: `step` is overdue, or the module was moved or wrapped in DDP.
        """
        if self.centres.data_ptr() != self._head.centres.data_ptr():
            raise RuntimeError("a PartialFC cannot be moved or cast; give device= when making it")
        earlier = self._pending if torch.is_grad_enabled() else []
        if len(earlier) == self._passes:
            raise RuntimeError(
                f"call step(lr) after {self._passes} forward pass(es) that are trained on, "
                "or discard() if they are not, or raise gradient_acc"
            )
        self._check_ranks(len(embeddings), len(labels))
        if earlier and self._places and len(embeddings) > self._batch_size:
            raise ValueError("a step's later passes must have at most batch_size embeddings each")
        labels = self._collectives.all_gather_stacked(
            labels.to(embeddings.device, torch.int64)
        ).flatten()
        on_host = labels.cpu().numpy()
        if on_host.min() < 0 or on_host.max() >= self._num_classes:
            raise ValueError(f"labels must be from 0 to {self._num_classes - 1}")
        rows = self._rows(on_host, earlier[-1].rows if earlier else None)
        ones = torch.ones(len(embeddings), device=embeddings.device)
        with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
            loss, _, gradient, saved = self._head.forward(
                embeddings.detach(),
                weights=ones,
                labels=labels,
                rows=self._head.upload_rows(rows),
                margin_share=ones[0],
            )
        loss = _KnownGradient.apply(embeddings, loss, gradient * self._collectives.size)
        if torch.is_grad_enabled():
            factors: list[Tensor] = []
            frozen = not loss.requires_grad
            self._pending.append(_Pass(saved, rows, loss.isfinite(), frozen, factors))
            loss.requires_grad_().register_hook(factors.append)
        return loss

    def _check_ranks(self, embeddings: int, labels: int) -> None:
        """All ranks raise together, so that none is left waiting in a collective."""
        holds_own_rows = int(self.first_class) == self.classes.start
        own = torch.tensor([embeddings, labels, holds_own_rows], device=self._hardware.device)
        facts = self._collectives.all_gather_stacked(own).cpu()
        if not facts[:, 2].all():
            raise RuntimeError(
                "a rank's centres were replaced by another rank's. Keep the PartialFC out of "
                "DistributedDataParallel, which broadcasts buffers."
            )
        if (facts[:, :2] != embeddings).any():
            raise ValueError(
                "every rank must give the same number of embeddings and labels, but they gave "
                f"{facts[:, 0].tolist()} and {facts[:, 1].tolist()}"
            )

    def _rows(self, labels: np.ndarray, earlier: np.ndarray | None) -> np.ndarray | None:
        """Sample the centres on a step's first pass. Later passes add only their own positives."""
        shard = self._head.shard
        if earlier is None:
            rows, _ = sample_rows(shard, labels, self._sample_rate, self._seed, int(self.steps) + 1)
            return (
                None
                if rows is None
                else np.pad(rows, (self._places, 0), constant_values=len(shard))
            )
        own = labels[(labels >= shard.start) & (labels < shard.stop)] - shard.start
        new, rows = np.setdiff1d(own, earlier), earlier.copy()
        free = np.flatnonzero(rows == len(shard))
        rows[free[: len(new)]] = new
        return rows

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float | None = None) -> None:
        """Update the rows that the passes since the last step used, unless a loss was not finite.

        Args:
            lr: The centres' learning rate.
            loss_scale: If given, the centres follow whatever went backward, divided by this.
                Otherwise the mean of the passes' losses must have gone backward.

        Raises:
            ValueError: Another multiple of a loss went backward, and there is no `loss_scale`. The
                passes then remain, for another `step` or for `discard`.
            RuntimeError: There has been no forward pass since the last step.
        """
        if not (passes := self._pending):
            raise RuntimeError("step(lr) needs a forward pass before it")
        factors = self._factors(loss_scale)
        saved = SavedForUpdate.joined(
            [p.saved.scaled(f) for p, f in zip(passes, factors, strict=True)]
        )
        finite = (torch.stack([each.finite for each in passes]) & factors.isfinite()).all()
        self._pending = []
        self.steps += 1
        seed = rounding_seed(self._seed, int(self.steps), self._head.shard)
        upload = self._hardware.upload
        with torch.autocast(self._hardware.device.type, enabled=False):
            self._head.update(
                saved, lr=upload(np.array(lr, np.float32)), finite=finite, seed=upload(seed)
            )

    def discard(self) -> None:
        """Forget the passes since the last step, as when a `GradScaler` skips the backbone's."""
        self._pending = []

    def _factors(self, loss_scale: float | None) -> Tensor:
        """Return the weight of each pass in the centres' gradient."""
        count, device = len(self._pending), self._hardware.device
        mean = torch.full([count], 1 / count, device=device)
        if loss_scale is not None and not (
            0 < loss_scale < math.inf and all(each.factors for each in self._pending)
        ):
            raise ValueError("loss_scale must be above 0, and needs backward() before step()")
        own = torch.zeros_like(mean)
        for index, each in enumerate(self._pending):
            if each.factors:
                own[index] = torch.stack(each.factors).sum()
            elif each.frozen:
                own[index] = 1 / count
        factors = self._collectives.all_gather_stacked(own)  # (ranks, passes)
        if loss_scale is not None:
            return (factors / loss_scale).mean(0)
        if len(wrong := factors[~torch.isclose(factors, mean, rtol=1e-6, atol=0)]):
            raise ValueError(
                f"a loss went backward with the factor {float(wrong[0]):g}, and the mean of "
                f"{count} pass(es) has {1 / count:g}. Call step(lr, loss_scale=1) to make the "
                "centres follow that factor, give a loss scaler's scale as loss_scale, or call "
                "discard() for passes that are not trained on."
            )
        return mean


class _Pass(NamedTuple):
    saved: SavedForUpdate
    rows: np.ndarray | None
    finite: Tensor
    frozen: bool
    """Whether its embeddings need no gradient, so that `backward` may be left out."""
    factors: list[Tensor]
    """What reached its loss in each backward pass."""


def _check_shard(head: PartialFC, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Refuse another rank's state dict. One that version 0.1 saved does not say whose it is."""
    first = int(state.setdefault(f"{prefix}first_class", head.first_class))
    if first != head.classes.start:
        raise ValueError(
            f"this state dict holds the classes from {first}, and this rank's start at "
            f"{head.classes.start}. Each rank must save and load its own."
        )


def _margin(margins: Any, adaface_m: float, **options: Any) -> Margin:
    if callable(margins):
        name = f"{margins.__module__}:{getattr(margins, '__name__', type(margins).__name__)}"
        return OwnMargin(function=margins, **options).checked(name)
    if margins == "adaface":
        return Margin(m2=0, adaptive=adaface_m, **options)
    if isinstance(margins, str) or len(margins) != 3:
        raise ValueError("margins must be (m1, m2, m3), a function, or 'adaface'")
    return Margin(**dict(zip(("m1", "m2", "m3"), margins, strict=True)), **options)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embeddings: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * outer[0], None, None
