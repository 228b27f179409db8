"""The update rules, for the backbone's flat tensor and for the rows of a tile alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oneflow_face.config.settings import OptimiserSettings

State = dict[str, Tensor]


@dataclass(frozen=True)
class SGD:
    momentum: float = 0.9
    weight_decay: float = 5e-4
    decoupled: bool = False

    def new_state(self, weights: Tensor) -> State:
        return {"velocity": torch.zeros_like(weights)}

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        """The velocity includes the rate, as OneFlow's does."""
        decay = self.weight_decay * weights
        if self.decoupled:
            velocity = self.momentum * state["velocity"] + lr * gradient
            return weights - velocity - lr * decay, {"velocity": velocity}
        velocity = self.momentum * state["velocity"] + lr * (gradient + decay)
        return weights - velocity, {"velocity": velocity}


@dataclass(frozen=True)
class AdamW:
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.1

    def new_state(self, weights: Tensor) -> State:
        """Each row counts its own updates, as sampling gives it only some of the steps."""
        return {
            "velocity": torch.zeros_like(weights),
            "variance": torch.zeros_like(weights),
            "updates": weights.new_zeros(*weights.shape[:-1], 1, dtype=torch.float32),
        }

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        updates = state["updates"] + 1
        velocity = self.beta1 * state["velocity"] + (1 - self.beta1) * gradient
        variance = self.beta2 * state["variance"] + (1 - self.beta2) * gradient.square()
        spread = (variance / (1 - self.beta2**updates)).sqrt() + self.eps
        change = velocity / (1 - self.beta1**updates) / spread + self.weight_decay * weights
        state = {"velocity": velocity, "variance": variance, "updates": updates}
        return weights - lr * change, state


@dataclass(frozen=True)
class PlainSGD:
    weight_decay: float = 5e-4

    def new_state(self, weights: Tensor) -> State:
        return {}

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        return weights - lr * (gradient + self.weight_decay * weights), {}


@dataclass(frozen=True)
class RowWise:
    beta: float = 0.999

    def new_state(self, weights: Tensor) -> State:
        return {"moments": weights.new_zeros(len(weights), 2, dtype=torch.float32)}

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        variance, updates = state["moments"].split(1, 1)
        variance = self.beta * variance + (1 - self.beta) * gradient.square().mean(1, keepdim=True)
        spread = (variance / (1 - self.beta ** (updates + 1))).sqrt() + 1e-8
        return weights - lr / spread * gradient, {"moments": torch.cat([variance, updates + 1], 1)}


Optimiser = SGD | AdamW | PlainSGD | RowWise


def optimiser_for(settings: OptimiserSettings) -> Optimiser:
    if settings.optimizer == "adamw":
        betas = settings.momentum, settings.adam_beta2
        return AdamW(*betas, settings.adam_eps, settings.weight_decay)
    return SGD(settings.momentum, settings.weight_decay, settings.weight_decay_mode == "decoupled")


def head_optimiser_for(settings: OptimiserSettings) -> Optimiser:
    if settings.head_optimizer == "same":
        return optimiser_for(settings)
    return RowWise() if settings.head_optimizer == "rowwise" else PlainSGD(settings.weight_decay)
