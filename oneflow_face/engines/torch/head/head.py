"""One rank's shard of the margin softmax. It never holds a gradient for the whole shard.

`forward` walks the step's rows in tiles, and gives the loss and the embeddings' gradient.
`update` walks them again, once the step is known to be finite, and changes only those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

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
from oneflow_face.engines.torch.head.tiles import Slopes, Sums
from oneflow_face.engines.torch.optimisers import Optimiser, State

# Rows come from the sampler, so the innermost loops need not check them.
_TRUSTED_ROWS = {"assert_indirect_indexing": False}


@dataclass(frozen=True)
class Pending:
    """What `update` needs from `forward`."""

    tiles: Sequence[Tensor]
    """The rows of each."""
    batch: Tensor
    embeddings: Tensor
    targets: Tensor
    slopes: Slopes
    grad_scale: Tensor
    max_logits: list[Tensor]
    kept: list[Tensor]
    inv_norms: list[Tensor]

    def scaled(self, factor: Tensor) -> "Pending":
        """As if the loss had been multiplied by `factor`."""
        log_total, others, target = self.slopes
        slopes = Slopes(log_total, others * factor, target * factor)
        return replace(
            self, slopes=slopes, grad_scale=self.grad_scale / factor.abs().clamp_min(1e-9)
        )

    @classmethod
    def joined(cls, passes: Sequence["Pending"]) -> "Pending":
        """Forward passes as one batch. A later one may have rows where earlier ones are padded."""

        def join(lists: list[Sequence[Tensor]]) -> list[Tensor]:
            return [torch.cat(pieces) for pieces in zip(*lists, strict=True)]

        batch, embeddings, targets = join([(p.batch, p.embeddings, p.targets) for p in passes])
        slopes = Slopes(*join([p.slopes for p in passes]))
        scale = 1 / torch.stack([1 / p.grad_scale for p in passes]).sum()
        max_logits, kept = join([p.max_logits for p in passes]), join([p.kept for p in passes])
        last = passes[-1]
        return cls(
            last.tiles, batch, embeddings, targets, slopes, scale, max_logits, kept, last.inv_norms
        )


class Head:
    """With `split` off, every rank holds every class and repeats the same work on the global batch.

    That moves a few embeddings between ranks where a gradient of the whole head would otherwise go.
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
        self._stored = {"centres": self.centres, **self.state}
        self._aliases = {name: _alias(rows) for name, rows in self._stored.items()}
        self._frozen = torch.zeros(rows, dtype=torch.bool, device=hardware.device)
        self.quality = Quality(adaface_h, hardware.device)
        region = partial(hardware.compile, "head")
        self._pack, self._unpack_gradient = region(softmax.pack), region(softmax.unpack_gradient)
        self._begin, self._combine = region(softmax.begin), region(softmax.combine)
        self._accumulate = region(tiles.accumulate, **_TRUSTED_ROWS)
        self._exponentials = region(tiles.exponentials, **_TRUSTED_ROWS)
        self._update = region(tiles.update, **_TRUSTED_ROWS, **IN_PLACE)
        self._update_quality = region(self.quality.update)

    def classes(self, start: int, stop: int) -> State:
        """Views of the centres and the optimiser's state, with one row for each class id."""
        chosen = slice(start - self.shard.start, stop - self.shard.start)
        stored = self._stored.items()
        return {name: rows.view(len(self.shard) + 1, -1)[chosen] for name, rows in stored}

    def freeze(self, start: int, frozen: np.ndarray) -> None:
        """Say for each class id from `start` on whether its centres are held still."""
        classes = self._frozen.view(len(self.shard) + 1, -1)[start - self.shard.start :]
        classes[: len(frozen)] = torch.tensor(frozen)[:, None]

    def tiled(self, classes: np.ndarray, at_least: int = 0) -> np.ndarray:
        """The rows of `centres` for some classes of the shard: (tiles, rows of a tile)."""
        size, each = self.tiling.rows, self._margin.sub_centres
        padding = max(-len(classes) % size, at_least * size - len(classes))
        padded = np.concatenate([classes, np.full(padding, len(self.shard))])
        rows = padded[:, None] * each + np.arange(each)
        return rows.astype(np.int32).reshape(-1, size * each)

    @cached_property
    def all_rows(self) -> Tensor:
        return self.upload_rows(np.arange(len(self.shard)))

    def upload_rows(self, classes: np.ndarray | None) -> Tensor:
        """`tiled`, on the device. None means all."""
        return self.all_rows if classes is None else self._hardware.upload(self.tiled(classes))

    def forward(
        self,
        embeddings: Tensor,
        weights: Tensor,
        labels: Tensor,
        rows: Tensor,
        margin_share: Tensor,
        total_weight: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Pending]:
        """The global batch's mean loss, and its gradient for this rank's embeddings.

        `embeddings` and `weights` are this rank's; `labels` are every rank's. `total_weight` is
        that of the whole step, if this is one pass of several.
        """
        margin, collectives, dtype = self._margin, self._collectives, self._hardware.dtype
        batch = collectives.all_gather(self._pack(embeddings, weights, margin))
        unit, targets, sums = self._begin(batch, labels, self.centres, self.shard, margin, dtype)
        row_tiles = rows.unbind()
        sums, *of_tiles = self._first_pass(sums, unit, targets.rows, row_tiles)

        shards = torch.stack([sums.max_logit + sums.sum_exp.log(), targets.cosine])
        shards = collectives.all_gather(shards) if self._split else shards
        loss, slopes, scale, at_unit, at_norm = self._combine(
            shards, batch, sums, targets.unit, margin_share, total_weight, margin, self.quality
        )
        own = slice(collectives.rank * len(embeddings), (collectives.rank + 1) * len(embeddings))
        at_unit = collectives.reduce_scatter(at_unit) if self._split else at_unit[own]
        at_norm = None if at_norm is None else at_norm[own]
        pending = Pending(row_tiles, batch, unit, targets.rows, slopes, scale, *of_tiles)
        return loss, self._unpack_gradient(at_unit, at_norm, embeddings, margin), pending

    def update(self, pending: Pending, lr: Tensor, finite: Tensor, seed: Tensor) -> None:
        """`seed` decides the rounding of bf16 storage."""
        batch = pending.embeddings, pending.targets
        step = *batch, pending.slopes, pending.grad_scale, 1 / pending.grad_scale, lr, finite, seed
        stored = self._stored, self._aliases, self._frozen
        for index, (rows, top) in enumerate(zip(pending.tiles, pending.max_logits, strict=True)):
            if index < len(pending.kept):
                kept = pending.kept[index]
            else:
                kept = self._exponentials(top, *batch, self.centres, rows, self._margin)
            arguments = *stored, rows, kept, pending.inv_norms[index], top, *step
            self._update(*arguments, self._margin, self._optimiser)
        if self._margin.adaptive:
            self._update_quality(pending.batch[:, -2], finite)

    def _first_pass(
        self, sums: Sums, embeddings: Tensor, targets: Tensor, row_tiles: Sequence[Tensor]
    ) -> tuple[Sums, list[Tensor], list[Tensor], list[Tensor]]:
        max_logits: list[Tensor] = []
        kept: list[Tensor] = []
        inv_norms: list[Tensor] = []
        for rows in row_tiles:
            sums, tile, inv_norm = self._accumulate(
                sums, embeddings, targets, self.centres, rows, self._margin
            )
            max_logits.append(sums.max_logit)
            inv_norms.append(inv_norm)
            if len(kept) < self.tiling.kept:
                kept.append(tile)
        return sums, max_logits, kept, inv_norms


def _alias(rows: Tensor) -> Tensor:
    """The same memory, as a tensor that the compiler takes for another. See `tiles.update`."""
    if rows.shape[1] == 1:
        return rows
    # The meta device has no memory to share, but must be traced as a real one is.
    return torch.empty_like(rows) if rows.is_meta else torch.from_dlpack(rows)
