"""The update rules, for the backbone's flat tensor and for the rows of a tile alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oneflow_face.config.settings import OptimiserSettings, Settings

State = dict[str, Tensor]


class Optimiser:
    """An update rule in two halves, so that the head can store the new state between them."""

    def new_state(self, weights: Tensor) -> State:
        return {}

    def advance(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> State:
        """Return the next state."""
        return {}

    def move(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> Tensor:
        """Return the next weights, given the next state."""
        raise NotImplementedError

    def update(
        self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor
    ) -> tuple[Tensor, State]:
        state = self.advance(weights, state, gradient, lr)
        return self.move(weights, state, gradient, lr), state


@dataclass(frozen=True)
class SGD(Optimiser):
    """The velocity includes the rate, as OneFlow's does."""

    momentum: float = 0.9
    weight_decay: float = 5e-4
    decoupled: bool = False

    def new_state(self, weights: Tensor) -> State:
        return {"velocity": torch.zeros_like(weights)}

    def advance(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> State:
        if not self.decoupled:
            gradient = gradient + self.weight_decay * weights
        return {"velocity": self.momentum * state["velocity"] + lr * gradient}

    def move(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> Tensor:
        moved = weights - state["velocity"]
        return moved - lr * (self.weight_decay * weights) if self.decoupled else moved


@dataclass(frozen=True)
class AdamW(Optimiser):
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

    def advance(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> State:
        return {
            "velocity": self.beta1 * state["velocity"] + (1 - self.beta1) * gradient,
            "variance": self.beta2 * state["variance"] + (1 - self.beta2) * gradient.square(),
            "updates": state["updates"] + 1,
        }

    def move(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> Tensor:
        mean = state["velocity"] / (1 - self.beta1 ** state["updates"])
        spread = (state["variance"] / (1 - self.beta2 ** state["updates"])).sqrt() + self.eps
        return weights - lr * (mean / spread + self.weight_decay * weights)


@dataclass(frozen=True)
class PlainSGD(Optimiser):
    weight_decay: float = 5e-4

    def move(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> Tensor:
        return weights - lr * (gradient + self.weight_decay * weights)


@dataclass(frozen=True)
class RowWise(Optimiser):
    """Row-wise AdaGrad on the sphere: a centre turns, and keeps its length.

    The tangent of its turn is lr * |g| / sqrt(floor + the sum of |g|^2 so far), for the gradient g
    of its direction. With `image_gradient` as the unit of g, that sum counts badly placed images,
    whatever the batch and the scale.
    """

    image_gradient: float
    """About the most that one image gives: the scale over the global batch."""
    floor: float = 1 / 16
    """Keeps the small gradients of a negative from taking full steps."""

    def new_state(self, weights: Tensor) -> State:
        return {"accumulator": weights.new_zeros(len(weights), 1, dtype=torch.float32)}

    def advance(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> State:
        return {"accumulator": state["accumulator"] + self._squared(weights, gradient)}

    def move(self, weights: Tensor, state: State, gradient: Tensor, lr: Tensor) -> Tensor:
        rate = lr * (state["accumulator"] + self.floor).rsqrt()
        cosine = (1 + rate.square() * self._squared(weights, gradient)).rsqrt()
        along = cosine * rate * weights.square().sum(1, keepdim=True) / self.image_gradient
        return cosine * weights - along * gradient

    def _squared(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """Return |g|^2. `gradient` is at a right angle to the weights, and shrinks as they grow."""
        first, second = (each.square().sum(1, keepdim=True) for each in (weights, gradient))
        return first * second / self.image_gradient**2


def optimiser_for(settings: OptimiserSettings) -> Optimiser:
    """Under Muon, return the rule for all but the backbone's matrices."""
    if settings.optimizer != "sgd":
        return AdamW(
            beta1=settings.momentum,
            beta2=settings.adam_beta2,
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay,
        )
    return SGD(settings.momentum, settings.weight_decay, settings.weight_decay_mode == "decoupled")


def head_optimiser_for(settings: Settings) -> Optimiser:
    if settings.head_optimizer == "rowwise":
        return RowWise(settings.loss_s / settings.global_batch)
    if settings.head_optimizer == "plain":
        return PlainSGD(settings.weight_decay)
    return optimiser_for(settings)
