"""SGD with momentum, on one rank's local tensors."""

from dataclasses import dataclass

import oneflow as flow

from oneflow_face.config.settings import OptimiserSettings


@dataclass(frozen=True)
class UpdateControl:
    """The device computes these two tensors of shape (1,), so an update needs no host read."""

    factor: flow.Tensor
    """The gradient's multiplier, which undoes the loss scale and clips."""
    skip: flow.Tensor
    """Unless this int64 is 0, the weight and the velocity stay as they are."""


class Sgd:
    """OneFlow's fused kernel, which computes

        v = beta * v + scale * factor * g + l2 * w;  w = w - rate * (v + weight_decay * w).

    With `rate` 1 and the learning rate folded into the other numbers, that is `Engine`'s rule.
    A graph's own optimiser would fix the schedule at compile time and update every row.
    """

    def __init__(self, settings: OptimiserSettings) -> None:
        self._momentum = settings.momentum
        self._l2 = settings.weight_decay if settings.weight_decay_mode == "l2" else 0.0
        self._decoupled = settings.weight_decay - self._l2
        builder = flow.stateful_op("momentum_update")
        for name in ("model", "model_diff", "momentum", "scale_by_tensor", "skip_if"):
            builder = builder.Input(name)
        self._kernel = builder.Build()

    def update(
        self,
        weight: flow.Tensor,
        gradient: flow.Tensor,
        velocity: flow.Tensor,
        lr: float,
        control: UpdateControl,
    ) -> None:
        flow._C.dispatch_momentum_update(
            self._kernel,
            (weight, gradient, velocity, control.factor, control.skip),
            learning_rate=1.0,
            beta=self._momentum,
            scale=lr,
            l2=lr * self._l2,
            weight_decay=lr * self._decoupled,
        )
