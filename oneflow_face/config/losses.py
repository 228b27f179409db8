"""What each loss needs. A new one is an entry here and, if its margin is new, a margin function."""

from dataclasses import dataclass

from oneflow_face.errors import UserError
from oneflow_face.system.user_code import FUNCTION_NAME

LOSS_KEYS = ("loss_s", "loss_m1", "loss_m2", "loss_m3")
NEED_COSINES = {"sub_centres": 1, "interclass_filtering_threshold": 0}
"""Settings that only a normalised loss takes, with the value that turns each off."""


@dataclass(frozen=True)
class Loss:
    margin: str
    """The name of the engines' margin function. `combined` is cos(m1 * theta + m2) - m3."""
    numbers: tuple[float, float, float, float]
    """The defaults of `LOSS_KEYS`."""
    keys: tuple[str, ...] = LOSS_KEYS
    """The settings that the loss reads. Any of `LOSS_KEYS` that is not listed cannot be changed."""
    normalised: bool = True
    """True if the logits are cosines, and False if they are plain dot products."""

    @property
    def defaults(self) -> dict[str, float]:
        return dict(zip(LOSS_KEYS, self.numbers, strict=True))


LOSSES = {
    "softmax": Loss("combined", (1.0, 1.0, 0.0, 0.0), keys=(), normalised=False),
    "nsoftmax": Loss("combined", (64.0, 1.0, 0.0, 0.0)),
    "arcface": Loss("combined", (64.0, 1.0, 0.5, 0.0)),
    "cosface": Loss("combined", (64.0, 1.0, 0.0, 0.4)),
    "combined": Loss("combined", (64.0, 1.0, 0.3, 0.2)),
    "adaface": Loss("adaface", (64.0, 1.0, 0.0, 0.0), keys=("loss_s", "adaface_m", "adaface_h")),
}
_OWN = Loss("own", (64.0, 1.0, 0.0, 0.0), keys=("loss_s",))


def loss_named(name: str) -> Loss:
    """Return a built-in loss, or the entry for a user's `module:function`, without importing it."""
    if FUNCTION_NAME.fullmatch(name):
        return _OWN
    if name not in LOSSES:
        raise UserError(
            f"loss {name!r} is not one of {', '.join(LOSSES)}. Name your own as module:function."
        )
    return LOSSES[name]


def why_fixed(name: str) -> str:
    """Explain why this loss refuses one of `LOSS_KEYS`, and what to do instead."""
    if (loss := loss_named(name)) is _OWN:
        return f"loss={name} brings its own margin. Remove it, and change that function."
    if own := " and ".join(each for each in loss.keys if each not in LOSS_KEYS):
        return f"loss={name} has no margin of that name. Remove it, and shape the loss with {own}."
    return f"loss={name} has no scale or margin to set. Remove it, or use loss=combined."


def name_for_margins(name: str, m1: float, m2: float, m3: float) -> str:
    """Rename nsoftmax, arcface or cosface to match the margins in use. Other names stay."""
    if name not in ("nsoftmax", "arcface", "cosface"):
        return name
    if m1 != 1 or (m2 and m3):
        return "combined"
    return "arcface" if m2 else "cosface" if m3 else "nsoftmax"
