"""The backbone's parameters, gradients and optimiser state, each in one flat tensor.

The optimiser is then a single fused kernel, and a fused all-reduce is a slice that needs no copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from oneflow_face.engines.torch.optimisers import Optimiser, State

_ALIGNMENT = 16  # In values: compiled kernels load whole vectors.
_EAGER_CHUNK = 1 << 20  # Unfused, each operation makes a temporary as large as what it works on.


@dataclass(frozen=True)
class Slot:
    name: str
    parameter: nn.Parameter
    start: int
    stop: int

    def view(self, flat: Tensor, start: int | None = None) -> Tensor:
        """Return this parameter's part of a flat tensor, with its shape and memory layout."""
        start = self.start if start is None else start
        return flat.as_strided(self.parameter.shape, self.parameter.stride(), start)


class FlatParameters:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], optimiser: Optimiser, clip: float | None
    ) -> None:
        self.slots: list[Slot] = []
        """The last layer comes first, as backward finishes the parameters in that order."""
        size = 0
        for name, parameter in reversed(list(parameters.items())):
            if parameter.requires_grad:
                stop = size + parameter.numel() + -parameter.numel() % _ALIGNMENT
                self.slots.append(Slot(name, parameter, size, stop))
                size = stop
        self.weights = torch.zeros(size, device=self.slots[0].parameter.device)
        self.gradient = torch.zeros_like(self.weights)
        self.state = optimiser.new_state(self.weights)
        for slot in self.slots:
            slot.parameter.data = slot.view(self.weights).copy_(slot.parameter.data)
        self._optimiser, self._clip = optimiser, clip

    def named_state(self) -> State:
        """Return views of the optimiser's state, as `velocity.<parameter>` and the like."""
        named: State = {}
        for kind, flat in self.state.items():
            if flat.shape == self.weights.shape:
                named |= {f"{kind}.{slot.name}": slot.view(flat) for slot in self.slots}
            else:
                named[kind] = flat
        return named

    def gradient_norm(self, loss_scale: Tensor) -> Tensor:
        sums = [(chunk / loss_scale).square().sum() for chunk in chunks(self.gradient)]
        return torch.stack(sums).sum().sqrt()

    def shared_updates(self, norm: Tensor, loss_scale: Tensor) -> Tensor | None:
        """Return Muon's all-reduced updates for `step`, or None under another optimiser."""
        return None

    def step(
        self, lr: Tensor, norm: Tensor, loss_scale: Tensor, finite: Tensor, shared: Tensor | None
    ) -> None:
        """Unscale, clip, update if the step is finite, and clear the gradient."""
        factor = self._gradient_factor(norm, loss_scale)
        weights, gradients = chunks(self.weights), chunks(self.gradient)
        for old, gradient, state in zip(weights, gradients, self._states(), strict=True):
            new, new_state = self._optimiser.update(old, state, gradient * factor, lr)
            old.copy_(torch.where(finite, new, old))
            for kind, stored in state.items():
                stored.copy_(torch.where(finite, new_state[kind], stored))
            gradient.zero_()

    def _gradient_factor(self, norm: Tensor, loss_scale: Tensor) -> Tensor:
        factor = 1 / loss_scale
        if self._clip is not None:
            factor = factor * (self._clip / (norm + 1e-6)).clamp_max(1)
        return factor

    def _states(self) -> list[State]:
        """Split the state into chunks. Only the last chunk advances the count of updates."""
        count = len(chunks(self.weights))
        pieces = {
            kind: chunks(flat)
            if flat.shape == self.weights.shape
            else [*(flat.clone() for _ in range(count - 1)), flat]
            for kind, flat in self.state.items()
        }
        return [{kind: each[index] for kind, each in pieces.items()} for index in range(count)]


def chunks(flat: Tensor) -> Sequence[Tensor]:
    whole = torch.compiler.is_compiling() or flat.is_cuda
    return [flat] if whole else flat.split(_EAGER_CHUNK)
