"""Fused all-reduces of the backbone's gradient, started while backward still runs.

The buckets are fixed for the run. That holds the fusion bounds from the first step, and keeps the
order of additions, and so the result, the same after a resume.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from oneflow_face.engines.torch.flat import FlatParameters, Slot
from oneflow_face.engines.torch.peers import Peers


def group_slots(slots: Sequence[Slot], most_values: float, most_tensors: int) -> list[list[Slot]]:
    """Runs of neighbouring slots within both bounds. An oversized tensor travels alone."""
    buckets: list[list[Slot]] = []
    for slot in slots:
        last = buckets[-1] if buckets else []
        if 0 < len(last) < most_tensors and slot.stop - last[0].start <= most_values:
            last.append(slot)
        else:
            buckets.append([slot])
    return buckets


class Buckets:
    def __init__(
        self,
        flat: FlatParameters,
        peers: Peers,
        threshold_mb: float,
        max_ops: int,
        wire: torch.dtype = torch.float32,
    ) -> None:
        most_values = threshold_mb * 2**20 / wire.itemsize
        groups = group_slots(flat.slots, most_values, max_ops) if peers.size > 1 else []
        self.accumulating = False
        """While it is on, gradients only add up on this rank."""
        self._peers, self._wire = peers, wire
        self._slices = [flat.gradient[group[0].start : group[-1].stop] for group in groups]
        self._sizes = [len(group) for group in groups]
        self._awaited = list(self._sizes)
        self._started: list[Tensor] = []
        for bucket, group in enumerate(groups):
            for slot in group:
                slot.parameter.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def finish(self) -> None:
        """Wait until the gradient is the sum over the ranks."""
        while len(self._started) < len(self._slices):
            self._start_next()
        self._peers.finish_sums()
        for gradient, sent in zip(self._slices, self._started, strict=True):
            if sent is not gradient:
                gradient.copy_(sent)
        self._awaited, self._started = list(self._sizes), []

    def _arrived(self, bucket: int, _parameter: Tensor) -> None:
        if self.accumulating:
            return
        self._awaited[bucket] -= 1
        # Strictly in order, as every rank must start the same collectives in the same order.
        while len(self._started) < len(self._slices) and not self._awaited[len(self._started)]:
            self._start_next()

    def _start_next(self) -> None:
        sent = self._slices[len(self._started)].to(self._wire)
        self._started.append(sent)
        self._peers.start_sum(sent)
