"""Fused all-reduces of the backbone's gradient, started while backward still runs.

The buckets are fixed for the run. That holds the fusion bounds from the first step, and keeps the
order of additions, and so the result, the same after a resume. A bucket's tensors are added to the
flat gradient together, in one launch.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from oneflow_face.engines.torch.backbone.flat import FlatParameters, Slot
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.errors import UserError


def group_slots(slots: Sequence[Slot], most_values: float, most_tensors: int) -> list[list[Slot]]:
    """Group neighbouring slots within both bounds. An oversized tensor gets its own bucket."""
    buckets: list[list[Slot]] = []
    for slot in slots:
        last = buckets[-1] if buckets else []
        if 0 < len(last) < most_tensors and slot.stop - last[0].start <= most_values:
            last.append(slot)
        else:
            buckets.append([slot])
    return buckets


class Buckets:
    """Runs the backbone's backward pass, and all-reduces its gradient as DDP would.

    With `reentrant`, the backbone may call backward itself, which `autograd.grad` forbids. Its
    gradients then pass through `.grad`, at the cost of one more call for each.
    """

    def __init__(
        self,
        flat: FlatParameters,
        collectives: Collectives,
        threshold_mb: float,
        max_ops: int,
        wire: torch.dtype = torch.float32,
        reentrant: bool = False,
    ) -> None:
        groups = group_slots(flat.slots, threshold_mb * 2**20 / wire.itemsize, max_ops)
        self._collectives, self._reentrant = collectives, reentrant
        self._wire = wire if collectives.size > 1 else torch.float32
        self._parameters = [slot.parameter for slot in flat.slots]
        self._slices = [flat.gradient[group[0].start : group[-1].stop] for group in groups]
        self._sizes = [len(group) for group in groups]
        # For each bucket, during backward: its gradients so far, each with its place in the sum.
        self._arrived: list[list[tuple[Tensor, Tensor]]] = []
        self._added, self._all_reduce = 0, False
        self._sent: list[Tensor] = []
        for bucket, group in enumerate(groups):
            for slot in group:
                place = slot.view(flat.gradient)
                if reentrant:
                    take = partial(self._take, bucket, place)
                    slot.parameter.register_post_accumulate_grad_hook(take)
                else:
                    slot.parameter.register_hook(partial(self._receive, bucket, place))

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], all_reduce: bool) -> None:
        """Add to the flat gradient. With `all_reduce`, also start each bucket's all-reduce.

        Backward stays on the calling thread. A CUDA graph's capture must end where it began, and
        cuDNN keeps its tuning for each thread, so it would otherwise tune again inside a capture.
        """
        self._arrived, self._sent = [[] for _ in self._slices], []
        self._added, self._all_reduce = 0, all_reduce
        try:
            with torch.autograd.set_multithreading_enabled(False):
                if self._reentrant:
                    torch.autograd.backward(outputs, gradients)
                else:
                    torch.autograd.grad(outputs, self._parameters, gradients, allow_unused=True)
            while self._added < len(self._slices):
                self._add_next()
        finally:
            self._arrived = []

    def finish(self) -> None:
        """Wait until the gradient is the sum over the ranks."""
        self._collectives.wait_for_all_reduces()
        for gradient, sent in zip(self._slices, self._sent, strict=True):
            if sent is not gradient:
                gradient.copy_(sent)
        self._sent = []

    def _receive(self, bucket: int, place: Tensor, gradient: Tensor | None) -> Tensor | None:
        if not self._arrived or gradient is None:
            return None
        if bucket < self._added:  # Only a reentrant backward brings a parameter twice.
            if self._all_reduce and self._collectives.size > 1:
                raise UserError(
                    "the network uses a parameter both inside and outside a reentrant checkpoint, "
                    "so its gradient cannot be summed over the ranks. Pass use_reentrant=False."
                )
            return place.add_(gradient)
        self._arrived[bucket].append((place, gradient))
        # Buckets leave strictly in order, as all ranks must start the same collectives alike.
        while (i := self._added) < len(self._sizes) and len(self._arrived[i]) >= self._sizes[i]:
            self._add_next()
        return place  # Autograd holds what is returned to the end, and so frees the gradient.

    def _take(self, bucket: int, place: Tensor, parameter: Tensor) -> None:
        if self._arrived:
            gradient, parameter.grad = parameter.grad, None
            self._receive(bucket, place, gradient)

    def _add_next(self) -> None:
        arrived, total = self._arrived[self._added], self._slices[self._added]
        self._added += 1
        if arrived:
            torch._foreach_add_([place for place, _ in arrived], [new for _, new in arrived])
            arrived.clear()
        if self._all_reduce:
            self._sent.append(total if self._wire == total.dtype else total.to(self._wire))
            self._collectives.all_reduce_async(self._sent[-1])
