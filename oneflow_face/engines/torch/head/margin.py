"""How cosines become logits. The target's is s * (cos(m1 * theta + m2) - m3)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oneflow_face.config.losses import LOSS_KEYS, loss_named
from oneflow_face.config.settings import HeadSettings
from oneflow_face.errors import UserError
from oneflow_face.system.user_code import blamed, import_function

# The derivative divides by sin(theta), so the angle is kept away from 0 and pi.
COSINE_LIMIT = 1 - 1e-6

MarginFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes each image's target cosine and embedding norm, and returns the cosine with a margin."""
Backward = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""Takes the gradient of that result, and returns those of the cosines and, if used, the norms."""


@dataclass(frozen=True)
class Margin:
    """ArcFace by default. CosFace is `Margin(m2=0, m3=0.4)`."""

    s: float = 64.0
    m1: float = 1.0
    m2: float = 0.5
    m3: float = 0.0
    adaptive: float = 0.0
    """AdaFace's m: an image of quality q gets -m * q more of m2, and m * (1 + q) more of m3."""
    straight: bool = False
    """Take the derivative to be 1 everywhere, as arcface_torch does."""
    normalise: bool = True
    """If this is off, logits are plain dot products."""
    sub_centres: int = 1
    """A class's cosine is that of the nearest of its centres."""
    filter_above: float = 0.0
    """Other classes with a higher cosine are left out. 0 is off."""

    @staticmethod
    def from_settings(settings: HeadSettings) -> "Margin":
        loss = loss_named(settings.loss)
        return MARGINS[loss.margin](
            **({"name": settings.loss} if loss.margin == "own" else {}),
            s=settings.loss_s,
            m1=settings.loss_m1,
            m2=settings.loss_m2,
            m3=settings.loss_m3,
            **{key: getattr(settings, key) for key in loss.keys if key not in LOSS_KEYS},
            normalise=loss.normalised,
            straight=settings.margin_gradient == "straight",
            sub_centres=settings.sub_centres,
            filter_above=settings.interclass_filtering_threshold,
        )

    def apply(self, cosine: Tensor, quality: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return the target's cosine with `share` of the margins applied, and its derivative."""
        m1 = 1 + share * (self.m1 - 1)
        m2 = share * (self.m2 - self.adaptive * quality)
        m3 = share * (self.m3 + self.adaptive * (1 + quality))
        if self.m1 == 1 and self.m2 == self.adaptive == 0:
            return cosine - m3, torch.ones_like(cosine)
        theta = cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT).acos()
        angle = (m1 * theta + m2).clamp_min(0)
        # Past pi the cosine would rise again, so a line of slope 1 carries on from -1.
        past_pi = angle > math.pi
        value = torch.where(past_pi, cosine - 1 - ((math.pi - m2) / m1).cos(), angle.cos())
        derivative = torch.where(past_pi | self.straight, 1, m1 * angle.sin() / theta.sin())
        return value - m3, derivative

    def vjp(
        self, cosine: Tensor, norms: Tensor, quality: Tensor, share: Tensor
    ) -> tuple[Tensor, Backward]:
        """Apply the margin, and return its backward function too, as `torch.func.vjp` does."""
        value, derivative = self.apply(cosine, quality, share)
        return value, lambda gradient: (gradient * derivative, None)


@dataclass(frozen=True, kw_only=True)
class OwnMargin(Margin):
    """A user's function, which autograd differentiates."""

    function: MarginFunction

    def vjp(
        self, cosine: Tensor, norms: Tensor, quality: Tensor, share: Tensor
    ) -> tuple[Tensor, Backward]:
        def moved(inside: Tensor, norms: Tensor) -> Tensor:
            # It gets copies, which it may change in place.
            return torch.lerp(inside, self.function(inside.clone(), norms.clone()).float(), share)

        inside = cosine.clamp(-COSINE_LIMIT, COSINE_LIMIT)
        value, backward, *_ = torch.func.vjp(moved, inside, norms)
        return value, (lambda gradient: (gradient, None)) if self.straight else backward

    def checked(self, name: str) -> "OwnMargin":
        """Try the function on the CPU, so that a fault is named before training."""
        cosines, norms = torch.linspace(-1, 1, 65), torch.linspace(5, 50, 65)
        inside = cosines.clamp(-COSINE_LIMIT, COSINE_LIMIT)
        with blamed("loss", name, "fails when called with cosines and norms, each of shape (65,)"):
            first, second = (self.function(inside.clone(), norms.clone()) for _ in range(2))
        found = tuple(first.shape) if isinstance(first, Tensor) else type(first).__name__
        if found != cosines.shape:
            raise UserError(f"loss {name} turns 65 cosines into {found}. Return one for each.")
        with blamed("loss", name, "cannot be differentiated"):
            value, backward = self.vjp(cosines, norms, norms, torch.ones(()))
            derivative, _ = backward(torch.ones_like(value))
        if len(bad := cosines[~(value + derivative).isfinite()]):
            raise UserError(
                f"loss {name} has no finite value or slope at cosine {bad[0]:.2f}. "
                "Make it finite from -1 to 1, also in the branch that torch.where leaves out."
            )
        if not derivative.any():
            raise UserError(
                f"loss {name} has a slope of 0 everywhere. Do not detach the cosines, "
                "or set margin_gradient=straight."
            )
        if not torch.equal(first, second):
            raise UserError(
                f"loss {name} gives two results for one input, so ranks would disagree. "
                "Make it depend on its arguments alone."
            )
        return self


def _adaface(adaface_m: float, adaface_h: float, **options: Any) -> Margin:
    """`adaface_h` shapes the quality, which the head keeps."""
    return Margin(adaptive=adaface_m, **options)


def _own(name: str, **options: Any) -> Margin:
    return OwnMargin(function=import_function("loss", name), **options).checked(name)


MARGINS: dict[str, Callable[..., Margin]] = {"combined": Margin, "adaface": _adaface, "own": _own}
"""The keys are `Loss.margin`. A new margin is a subclass with its own `apply` and fields."""
