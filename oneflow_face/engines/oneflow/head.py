"""One rank's shard of the centres, and the window: the fixed-size copy that a step works on."""

import math

import numpy as np
import oneflow as flow
from oneflow import nn

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Arrays
from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT, SUM, Layout, piece, to_numpy
from oneflow_face.engines.oneflow.sgd import Sgd, UpdateControl
from oneflow_face.weights.bfloat16 import to_float32

_MASKED_LOGIT = -1e9


class Head:
    """A graph's shapes are fixed, so every rank's window has the same number of slots.

    The rows that take part fill the first slots and the rest are masked. With sampling the rows
    are copied in before the step and out after it. Without, the window is the shard itself.
    """

    def __init__(self, settings: Settings, layout: Layout, shard: Shard, num_classes: int) -> None:
        self._layout, self._start, self._length = layout, shard.start, len(shard)
        self._split = settings.model_parallel
        self._sbp = SPLIT if self._split else BROADCAST
        shards = layout.size if self._split else 1
        longest = math.ceil(num_classes / shards)
        # All positives take part even if they outnumber the sample, and a batch has only so many.
        sample = max(math.ceil(longest * settings.sample_rate), settings.global_batch)
        self._slots = min(longest, sample)

        width = settings.embedding_size
        self.window = nn.Parameter(layout.zeros((shards * self._slots, width), self._sbp))
        self._window = piece(self.window)
        self._centres = self._window
        if settings.partial_fc:
            self._centres = flow.zeros(longest, width, device=layout.device)
        self._velocity = flow.zeros_like(self._centres)
        self._rows: flow.Tensor | None = None
        self._used = self._length

    def prepare(self, batch: Batch) -> tuple[flow.Tensor, flow.Tensor]:
        """Fill the window, and return each label's slot and an additive mask of unused slots."""
        if self._centres is not self._window:
            rows = np.arange(self._length) if batch.rows is None else batch.rows
            self._used = len(rows)
            self._rows = self._layout.local(np.pad(rows, (0, self._slots - self._used)))
            self._window.copy_(flow._C.gather(self._centres, self._rows, axis=0))
        mask = np.where(np.arange(self._slots) < self._used, 0, _MASKED_LOGIT).astype(np.float32)
        if self._split:  # Only the owner of a class knows its slot, so an all-reduce joins them.
            slots = (batch.targets + self._layout.rank * self._slots) * (batch.targets >= 0)
            return self._layout.join(slots, SUM), self._layout.join(mask, SPLIT)
        own = np.split(batch.targets, self._layout.size)[self._layout.rank]
        return self._layout.join(own, SPLIT), self._layout.join(mask, BROADCAST)

    def update(self, sgd: Sgd, gradient: flow.Tensor, lr: float, control: UpdateControl) -> None:
        if self._rows is None:
            sgd.update(self._window, piece(gradient), self._velocity, lr, control)
            return
        velocity = flow._C.gather(self._velocity, self._rows, axis=0)
        sgd.update(self._window, piece(gradient), velocity, lr, control)
        rows = self._rows[: self._used].unsqueeze(1)
        for stored, fresh in ((self._centres, self._window), (self._velocity, velocity)):
            flow._C.tensor_scatter_nd_update(stored, rows, fresh[: self._used], inplace=True)

    def rows(self, start: int, stop: int) -> Arrays:
        span = slice(start - self._start, stop - self._start)
        return {
            "centres": to_numpy(self._centres[span]),
            "velocity": to_numpy(self._velocity[span]),
        }

    def load_rows(self, start: int, rows: Arrays) -> None:
        first = start - self._start
        for name, stored in (("centres", self._centres), ("velocity", self._velocity)):
            if name in rows:
                stored[first : first + len(rows[name])] = self._layout.local(to_float32(rows[name]))
