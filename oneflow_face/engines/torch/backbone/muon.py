"""Muon for the backbone's matrices, and AdamW for its other parameters.

    v <- beta v + (1 - beta) g,    w <- w - rate (orthogonal(beta v + (1 - beta) g) + decay w)

Each rank orthogonalises its own matrices and leaves the rest zero, so an all-reduce gives every
rank all of them. An all-gather would be padded to the largest matrix, which is a third of an r50,
once for every rank. All ranks keep all the momentum, so the state belongs to no rank count.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from oneflow_face.config.settings import OptimiserSettings
from oneflow_face.engines.torch.backbone import newton_schulz
from oneflow_face.engines.torch.backbone.flat import FlatParameters, chunks
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.optimisers import Optimiser, State, optimiser_for
from oneflow_face.errors import UserError

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_COLOURS = 3


def hidden_matrices(backbone: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the name and the shape as a matrix, a filter to a row, of what Muon updates.

    Those are the trained weights of linear layers, attention and convolutions, unless a
    convolution is grouped or takes the pixels.
    """
    shapes = {}
    for name, parameter in backbone.named_parameters():
        layer = backbone.get_submodule(name.rpartition(".")[0])
        dense = isinstance(layer, nn.Linear | nn.MultiheadAttention) or (
            isinstance(layer, _CONVOLUTIONS) and layer.groups == 1 and layer.in_channels > _COLOURS
        )
        shape = math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:])
        if dense and parameter.requires_grad and min(shape) > 1:
            shapes[name] = shape
    return shapes


def assign_ranks(costs: Sequence[int], ranks: int) -> list[int]:
    """Give each matrix, the dearest first, to the rank that has the least work so far."""
    owners, loads = [0] * len(costs), [0] * ranks
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def iteration_dtype(hardware: Hardware) -> torch.dtype:
    """Return bf16 if GPUs train in it. CPUs may differ, and the all-reduce needs one dtype."""
    in_bf16 = hardware.device.type != "cpu" and hardware.dtype == torch.bfloat16
    return torch.bfloat16 if in_bf16 else torch.float32


class MuonParameters(FlatParameters):
    """`velocity` serves both rules, and `variance` holds only the values that AdamW updates."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        matrices: Mapping[str, tuple[int, int]],
        settings: OptimiserSettings,
        hardware: Hardware,
        collectives: Collectives,
    ) -> None:
        if not matrices:
            raise UserError(
                "optimizer=muon updates linear layers and dense convolutions after the first, and "
                "the network trains none. Set optimizer=adamw."
            )
        for name, (_, columns) in matrices.items():
            if parameters[name].stride(0) != columns:  # Each row must lie in one piece.
                parameters[name].data = parameters[name].data.contiguous()
        super().__init__(parameters, Optimiser(), settings.clip_grad_norm)
        device = self.weights.device
        self.matrices = [slot for slot in self.slots if slot.name in matrices]
        self._others = [slot for slot in self.slots if slot.name not in matrices]
        spans = [torch.arange(slot.start, slot.stop) for slot in self._others]
        self.other_places = torch.cat([torch.arange(0), *spans]).to(device)
        """Where the values that AdamW updates lie in the flat tensors."""
        self._adamw, self._momentum = optimiser_for(settings), settings.momentum
        self.state = self._adamw.new_state(self.weights[self.other_places])
        self.state["velocity"] = torch.zeros_like(self.weights)
        # As tensors they are no constants of the compiled code, which other values can then share.
        self._rate_ratio = torch.tensor(settings.muon_lr / settings.lr, device=device)
        self._decay = torch.tensor(settings.muon_weight_decay, device=device)

        costs = [newton_schulz.cost(*matrices[slot.name], device) for slot in self.matrices]
        owners = zip(self.matrices, assign_ranks(costs, collectives.size), strict=True)
        own = [slot for slot, rank in owners if rank == collectives.rank]
        self._starts = [slot.start for slot in own]
        self._rows = [matrices[slot.name][0] for slot in own]
        self._columns = [matrices[slot.name][1] for slot in own]
        self._dtype, self._collectives = iteration_dtype(hardware), collectives
        self._compiled_own_updates = hardware.compile("optimiser", self._own_updates)

    def named_state(self) -> State:
        named = {f"velocity.{slot.name}": slot.view(self.state["velocity"]) for slot in self.slots}
        start = 0
        for slot in self._others:
            named[f"variance.{slot.name}"] = slot.view(self.state["variance"], start)
            start += slot.stop - slot.start
        return named | {"updates": self.state["updates"]}

    def shared_updates(self, norm: Tensor, loss_scale: Tensor) -> Tensor:
        """Return every matrix's orthogonal update, in a flat tensor. No state changes yet."""
        updates = self._compiled_own_updates(norm, loss_scale)
        self._collectives.all_reduce_async(updates)
        self._collectives.wait_for_all_reduces()
        return updates

    def step(
        self, lr: Tensor, norm: Tensor, loss_scale: Tensor, finite: Tensor, shared: Tensor | None
    ) -> None:
        assert shared is not None
        factor, places = self._gradient_factor(norm, loss_scale), self.other_places
        others = self.weights[places]
        state = self.state | {"velocity": self.state["velocity"][places]}
        moved, state = self._adamw.update(others, state, self.gradient[places] * factor, lr)
        flats = self.weights, self.gradient, self.state["velocity"], shared
        for weights, gradient, velocity, update in zip(*map(chunks, flats), strict=True):
            new = weights - lr * self._rate_ratio * (update + self._decay * weights)
            weights.copy_(torch.where(finite, new, weights))
            velocity.copy_(torch.where(finite, self._mixed(velocity, gradient * factor), velocity))
            gradient.zero_()
        # The loop also applied Muon's rule to AdamW's parameters. Their velocity is the same under
        # both rules, so only their weights are overwritten.
        self.weights[places] = torch.where(finite, moved, others)
        for kind in ("variance", "updates"):
            self.state[kind].copy_(torch.where(finite, state[kind], self.state[kind]))

    def _own_updates(self, norm: Tensor, loss_scale: Tensor) -> Tensor:
        # This is Nesterov's look-ahead, beta v' + (1 - beta) g for the next velocity v'.
        beta_squared = self._momentum**2
        factor = (1 - beta_squared) * self._gradient_factor(norm, loss_scale)
        decayed = beta_squared * self.state["velocity"]
        ahead = decayed.addcmul_(self.gradient, factor).to(self._dtype)
        return newton_schulz.orthogonal_updates(ahead, self._starts, self._rows, self._columns)

    def _mixed(self, velocity: Tensor, gradient: Tensor) -> Tensor:
        return self._momentum * velocity + (1 - self._momentum) * gradient
