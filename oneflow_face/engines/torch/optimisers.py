"""The update rules, for the backbone's flat tensor and for the rows of a tile alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oneflow_face.config.settings import OptimiserSettings, Settings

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
    """Row-wise AdaGrad on the sphere: a centre turns, and keeps its length.

    The tangent of its turn is lr * |g| / sqrt(floor + the sum of its |g|^2 so far), for the gradient
    g of its direction. With `image_gradient` as the unit of g, that sum counts badly placed images,
    whatever the batch and the scale.
    """

    image_gradient: float
    """About the most that one image gives: the scale over the global batch."""
    floor: float = 1 / 16
    """Keeps the small gradients of a negative from taking full steps."""

    def new_state(self, weights: Tensor) -> State:
        return {"accumulator": weights.new_zeros(len(weights), 1, dtype=torch.float32)}

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        """`gradient` is at a right angle to the weights, and shrinks as they grow."""
        factor = weights.square().sum(1, keepdim=True) / self.image_gradient
        squared = gradient.square().sum(1, keepdim=True) * factor / self.image_gradient
        accumulator = state["accumulator"] + squared
        rate = lr * (accumulator + self.floor).rsqrt()
        cosine = (1 + rate.square() * squared).rsqrt()
        return (weights - rate * factor * gradient) * cosine, {"accumulator": accumulator}


Optimiser = SGD | AdamW | PlainSGD | RowWise


def optimiser_for(settings: OptimiserSettings) -> Optimiser:
    if settings.optimizer == "adamw":
        betas = settings.momentum, settings.adam_beta2
        return AdamW(*betas, settings.adam_eps, settings.weight_decay)
    return SGD(settings.momentum, settings.weight_decay, settings.weight_decay_mode == "decoupled")


def head_optimiser_for(settings: Settings) -> Optimiser:
    if settings.head_optimizer == "rowwise":
        return RowWise(settings.loss_s / settings.global_batch)
    if settings.head_optimizer == "plain":
        return PlainSGD(settings.weight_decay)
    return optimiser_for(settings)
