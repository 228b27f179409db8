"""One rank's shard of the margin softmax, with Partial FC sampling (An and others, 2022).

Shapes: N ranks each bring b images, so the global batch is B = N * b. D is the embedding's width.

    x  (B, D)  the embeddings, as unit vectors       y  (B,)  their labels
    W  (R, D)  the unit centres that this rank uses in the step: those of the labels in its shard,
               and random negatives (`distributed/shard.py`)

With the scale s and the margin function f (`margin.py`), and j running over all ranks' centres:

    z[i, j]       = s * x[i] . W[j], but for the target: z[i, y[i]] = s * f(x[i] . W[y[i]])
    loss          = mean over the readable images i of (logsumexp over j of z[i, j]) - z[i, y[i]]
    G[i, j]       = d loss / d cosine = s * softmax(z[i])[j] / B, but for the target:
                    s * (softmax(z[i])[y[i]] - 1) * f' / B
    d loss / d x  = the sum over the ranks of G W       (B, D)
    d loss / d W  = G^T x                               (R, D), which never leaves the rank

`Head.forward` has four collectives:

    1. all-gather      the embeddings                                   (b, D + 2) -> (B, D + 2)
    2. all-reduce      the maximum of the logits                        (B,)
    3. all-reduce      the sum of the exponentials, and target cosines  (2, B)
    4. reduce-scatter  G W                                              (B, D) -> (b, D)

2 and 3 leave the target's logit out, so that each rank can add it with its margin afterwards.
The trainer sends no labels, as every rank works out the whole batch's.

Neither z nor a gradient of the whole shard is ever built. The forward pass is an online softmax
over tiles of centres. It accumulates G W as it goes, as FlashAttention does its output. Once the
step is known to be finite, `Head.update` makes G^T x tile by tile, and steps those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.tiling import Tiling
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import IN_PLACE, Hardware
from oneflow_face.engines.torch.head import softmax, tiles
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.quality import Quality
from oneflow_face.engines.torch.head.tiles import LogitGrads, Samples, StepScalars, Storage, Tile
from oneflow_face.engines.torch.optimisers import Optimiser, State

# Rows come from the sampler, so the innermost loops need not check them.
_TRUSTED_ROWS = {"assert_indirect_indexing": False}
_ONE_SHARD = Collectives()


@dataclass(frozen=True)
class SavedForUpdate:
    """What `Head.update` needs from `Head.forward`."""

    tiles: list[Tile]
    samples: Samples
    norms_and_weights: Tensor
    """(B, 2) each embedding's length, and its image's weight."""
    logit_grads: LogitGrads
    grad_scale: Tensor

    def scaled(self, factor: Tensor) -> "SavedForUpdate":
        """Return what would have been saved if the loss had been multiplied by `factor`."""
        log_total, others, target = self.logit_grads
        return replace(
            self,
            logit_grads=LogitGrads(log_total, others * factor, target * factor),
            grad_scale=self.grad_scale / factor.abs().clamp_min(1e-9),
        )

    @classmethod
    def joined(cls, passes: Sequence["SavedForUpdate"]) -> "SavedForUpdate":
        """Join the forward passes of one step into one batch."""

        def join(records: list[Sequence[Tensor]]) -> list[Tensor]:
            return [torch.cat(field) for field in zip(*records, strict=True)]

        def join_tile(of_passes: Sequence[Tile]) -> Tile:
            # The rows are the last pass's, which may have filled places that were padding before.
            return of_passes[-1]._replace(
                max_logit=torch.cat([tile.max_logit for tile in of_passes]),
                exponentials=torch.cat([tile.exponentials for tile in of_passes]),
            )

        return cls(
            tiles=list(map(join_tile, zip(*(each.tiles for each in passes), strict=True))),
            samples=Samples._make(join([each.samples for each in passes])),
            norms_and_weights=torch.cat([each.norms_and_weights for each in passes]),
            logit_grads=LogitGrads._make(join([each.logit_grads for each in passes])),
            grad_scale=1 / torch.stack([1 / each.grad_scale for each in passes]).sum(),
        )


class Forward(NamedTuple):
    """The outcome of a forward pass. Its loss and accuracy are means over the global batch."""

    loss: Tensor
    accuracy: Tensor
    gradient: Tensor
    """(b, D) the loss's gradient for this rank's embeddings."""
    saved: SavedForUpdate

    @classmethod
    def joined(cls, passes: Sequence["Forward"]) -> "Forward":
        """Join the forward passes of one step, which were given its `total_weight`."""
        if len(passes) == 1:
            return passes[0]
        losses, accuracies, gradients, saved = zip(*passes, strict=True)
        return cls(
            loss=torch.stack(losses).sum(),
            accuracy=torch.stack(accuracies).sum(),
            gradient=torch.cat(gradients),
            saved=SavedForUpdate.joined(saved),
        )


class Head:
    """The centres of one shard, with their optimiser.

    With `split` off, every rank holds every class and repeats the same work on the global batch.
    Only the first all-gather is then left, and no gradient of the head crosses the network.
    """

    def __init__(
        self,
        shard: Shard,
        width: int,
        *,
        margin: Margin,
        optimiser: Optimiser,
        tiling: Tiling,
        hardware: Hardware,
        collectives: Collectives,
        split: bool = True,
        storage: torch.dtype = torch.float32,
        adaface_h: float = 0.0,
    ) -> None:
        self.shard, self.tiling = shard, tiling
        self._margin, self._optimiser = margin, optimiser
        self._hardware, self._collectives, self._split = hardware, collectives, split
        # A class's centres are neighbouring rows. A spare last class pads tiles, and stays zero.
        rows = (len(shard) + 1) * margin.sub_centres
        self.centres = torch.zeros(rows, width, dtype=storage, device=hardware.device)
        self.state = optimiser.new_state(self.centres)
        tensors = {"centres": self.centres, **self.state}
        self._storage = Storage(
            tensors=tensors,
            aliases={name: _alias(tensor) for name, tensor in tensors.items()},
            frozen=torch.zeros(rows, dtype=torch.bool, device=hardware.device),
        )
        self._not_kept = torch.empty(0, device=hardware.device)
        self.quality = Quality(adaface_h, hardware.device)
        region = partial(hardware.compile, "head")
        self._pack, self._pack_backward = region(softmax.pack), region(softmax.pack_backward)
        self._begin, self._combine = region(softmax.begin), region(softmax.combine)
        self._summands = region(softmax.summands)
        self._accumulate = region(tiles.accumulate, **_TRUSTED_ROWS)
        self._recompute = region(tiles.recompute, **_TRUSTED_ROWS)
        self._update = region(tiles.update, **_TRUSTED_ROWS, **IN_PLACE)
        self._update_quality = region(self.quality.update)

    def forward(
        self,
        embeddings: Tensor,
        *,
        weights: Tensor,
        labels: Tensor,
        rows: Tensor,
        margin_share: Tensor,
        total_weight: Tensor | None = None,
    ) -> Forward:
        """Take the global batch's mean loss, and its gradient for this rank's embeddings.

        Args:
            embeddings: (b, D), from this rank's backbone.
            weights: (b,). An unreadable image has 0, and the others 1.
            labels: (B,), of all the ranks.
            rows: (tiles, rows of a tile), the centres that this step uses.
            margin_share: How much of the margin applies, from 0 to 1.
            total_weight: The weights' sum over the whole step, if it has several passes.
        """
        margin, collectives = self._margin, self._collectives
        packed = collectives.all_gather(self._pack(embeddings, weights, margin))
        samples, targets, sums = self._begin(
            packed, labels, self.centres, self.shard, margin, self._hardware.dtype
        )
        saved: list[Tile] = []
        for tile_rows in rows.unbind():
            sums, tile = self._accumulate(sums, samples, self.centres, tile_rows, margin)
            has_room = len(saved) < self.tiling.kept
            saved.append(tile if has_room else tile._replace(exponentials=self._not_kept))

        shards = collectives if self._split else _ONE_SHARD
        max_logit = shards.all_reduce(sums.max_logit.clone(), "max")
        loss, accuracy, logit_grads, grad_scale, unit_grad, norm_grad = self._combine(
            shards.all_reduce(self._summands(sums, targets, max_logit)),
            max_logit=max_logit,
            packed=packed,
            sums=sums,
            targets=targets,
            margin=margin,
            margin_share=margin_share,
            quality=self.quality,
            total_weight=total_weight,
        )
        own = slice(collectives.rank * len(embeddings), (collectives.rank + 1) * len(embeddings))
        gradient = self._pack_backward(
            unit_grad=collectives.reduce_scatter(unit_grad) if self._split else unit_grad[own],
            norm_grad=None if norm_grad is None else norm_grad[own],
            embeddings=embeddings,
            margin=margin,
        )
        return Forward(
            loss=loss,
            accuracy=accuracy,
            gradient=gradient,
            saved=SavedForUpdate(
                tiles=saved,
                samples=samples,
                norms_and_weights=packed[:, -2:],
                logit_grads=logit_grads,
                grad_scale=grad_scale,
            ),
        )

    def update(self, saved: SavedForUpdate, *, lr: Tensor, finite: Tensor, seed: Tensor) -> None:
        """Step the rows that `forward` used, if `finite`. `seed` decides the rounding to bf16."""
        scalars = StepScalars(
            lr=lr,
            finite=finite,
            rounding_seed=seed,
            grad_scale=saved.grad_scale,
            unscale=1 / saved.grad_scale,
        )
        for tile in saved.tiles:
            if not len(tile.exponentials):
                tile = self._recompute(tile, saved.samples, self.centres, self._margin)
            self._update(
                storage=self._storage,
                tile=tile,
                samples=saved.samples,
                grads=saved.logit_grads,
                step=scalars,
                margin=self._margin,
                optimiser=self._optimiser,
            )
        if self._margin.adaptive:
            self._update_quality(saved.norms_and_weights, finite)

    def classes(self, start: int, stop: int) -> State:
        """Return views of the centres and the optimiser's state, with one row for each class id."""
        chosen = slice(start - self.shard.start, stop - self.shard.start)
        stored = self._storage.tensors.items()
        return {name: rows.view(len(self.shard) + 1, -1)[chosen] for name, rows in stored}

    def freeze(self, start: int, frozen: np.ndarray) -> None:
        """Say for each class id from `start` on whether its centres are held still."""
        classes = self._storage.frozen.view(len(self.shard) + 1, -1)[start - self.shard.start :]
        classes[: len(frozen)] = torch.tensor(frozen)[:, None]

    def tiled(self, classes: np.ndarray, at_least: int = 0) -> np.ndarray:
        """Lay the rows of some of the shard's classes out as (tiles, rows of a tile)."""
        size, each = self.tiling.rows, self._margin.sub_centres
        padding = max(-len(classes) % size, at_least * size - len(classes))
        padded = np.concatenate([classes, np.full(padding, len(self.shard))])
        rows = padded[:, None] * each + np.arange(each)
        return rows.astype(np.int32).reshape(-1, size * each)

    @cached_property
    def all_rows(self) -> Tensor:
        return self.upload_rows(np.arange(len(self.shard)))

    def upload_rows(self, classes: np.ndarray | None) -> Tensor:
        """Put `tiled(classes)` on the device. None stands for the whole shard."""
        return self.all_rows if classes is None else self._hardware.upload(self.tiled(classes))


def _alias(rows: Tensor) -> Tensor:
    """Return the same memory as a tensor that the compiler takes for another one."""
    if rows.shape[1] == 1:
        return rows
    # The meta device has no memory to share, but must be traced as a real one is.
    return torch.empty_like(rows) if rows.is_meta else torch.from_dlpack(rows)
