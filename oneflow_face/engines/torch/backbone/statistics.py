"""BatchNorm's running statistics, which a forward pass changes before the step is known good."""

import torch
from torch import Tensor, nn

from oneflow_face.engines.torch.collectives import Collectives


class Statistics:
    def __init__(self, module: nn.Module) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in module.buffers():
            by_type.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self._groups = list(by_type.values())
        self._kept = self.copy()
        self._kept_pieces = self._pieces(self._kept)

    def copy(self) -> list[Tensor]:
        """Return a copy of all the statistics, as one tensor for each dtype."""
        return [torch.cat(group) for group in self._groups]

    def load(self, copies: list[Tensor]) -> None:
        self._load(self._pieces(copies))

    def keep(self) -> list[Tensor]:
        """Copy the statistics into the fixed tensors that `load_kept` reads, and return those."""
        for group, kept in zip(self._groups, self._kept, strict=True):
            torch.cat(group, out=kept)
        return self._kept

    def load_kept(self) -> None:
        self._load(self._kept_pieces)

    def broadcast(self, collectives: Collectives) -> None:
        """Give every rank the statistics of rank 0."""
        for kept in self.keep():
            collectives.broadcast(kept)
        self.load_kept()

    def _pieces(self, copies: list[Tensor]) -> list[tuple[Tensor, ...]]:
        sizes = ([len(buffer) for buffer in group] for group in self._groups)
        return [copy.split(size) for copy, size in zip(copies, sizes, strict=True)]

    def _load(self, pieces: list[tuple[Tensor, ...]]) -> None:
        for group, sources in zip(self._groups, pieces, strict=True):
            torch._foreach_copy_(group, sources)
