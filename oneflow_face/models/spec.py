"""What a backbone is, and whether weights fit it. No framework is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import IRESNET, OWN, Network, network_named

Weights = dict[str, np.ndarray]

_NAMES_SHOWN = 5
INPUT_MEAN = 127.5
FC_TYPES = ("E", "FC", "GDC")
MAX_BLOCKS = 1000


@dataclass(frozen=True)
class ModelSpec:
    """One backbone. Fields that are left at their empty default take the network's own value."""

    network: str
    embedding_size: int = 512
    fc_type: str = ""
    net_blocks: tuple[int, ...] = ()
    image_size: int = 112
    dropout: float = 0.0
    bn_eps: float = 0.0
    embedding_bn_eps: float = 0.0
    input_std: float = 127.5
    """The module takes `(x - 127.5) / input_std`, for RGB values x from 0 to 255."""
    activation: str = ""
    input_mean: float = INPUT_MEAN
    """The pixel value that a ResNet's first convolution sees as zero, and so pads with."""

    def __post_init__(self) -> None:
        network = network_named(self.network)
        object.__setattr__(self, "net_blocks", tuple(self.net_blocks or network.blocks))
        for name in ("fc_type", "bn_eps", "embedding_bn_eps", "activation"):
            object.__setattr__(self, name, getattr(self, name) or getattr(network, name))
        self._check_blocks(network)
        self._check_layers(network)

    def inheriting(self, trained: "ModelSpec") -> "ModelSpec":
        """Copy from `trained` the details that no setting chooses, such as BatchNorm's epsilon."""
        details = ("bn_eps", "embedding_bn_eps", "input_mean", "input_std", "activation")
        return replace(self, **{name: getattr(trained, name) for name in details})

    @property
    def format_version(self) -> int:
        """The first version of model files and checkpoints whose readers know all that is set."""
        return 1 if self.input_mean == INPUT_MEAN else 2

    def _check_blocks(self, network: Network) -> None:
        blocks = self.net_blocks
        if not network.takes_blocks:
            if blocks != network.blocks:
                raise UserError(
                    f"net_blocks={blocks} is set, but only y1 takes it and the network is "
                    f"{self.network}. Remove net_blocks, or use network=y1."
                )
        elif len(blocks) != 4 or not all(1 <= count <= MAX_BLOCKS for count in blocks):
            raise UserError(f"net_blocks={blocks} must be four counts from 1 to {MAX_BLOCKS}.")

    def _check_layers(self, network: Network) -> None:
        if self.image_size < network.family.smallest_image:
            raise UserError(
                f"image_size={self.image_size} is too small for {self.network}. "
                f"Use at least {network.family.smallest_image}."
            )
        if self.fc_type and not network.fc_type:
            raise UserError(
                f"fc_type={self.fc_type} is set, but {self.network} has its own embedding layer. "
                "Remove fc_type."
            )
        if self.fc_type and self.fc_type not in FC_TYPES:
            raise UserError(f"fc_type={self.fc_type!r} is not one of {', '.join(FC_TYPES)}.")
        if self.dropout and network.family == OWN:
            raise UserError(
                f"dropout={self.dropout} cannot reach inside {self.network}. "
                "Remove it, and put the dropout in the module."
            )
        if self.activation not in ("prelu", "relu"):
            raise UserError(f"activation={self.activation!r} is neither prelu nor relu.")
        if self.input_mean != INPUT_MEAN and network.family != IRESNET:
            raise UserError(f"input_mean={self.input_mean} is for ResNets, not {self.network}.")


def check_weights(expected: Mapping[str, Sequence[int]], weights: Mapping[str, np.ndarray]) -> None:
    """Refuse weights unless they have exactly the expected keys and shapes."""
    faults = {
        "missing": [key for key in expected if key not in weights],
        "not in the network": [key for key in weights if key not in expected],
        "of another shape": [
            f"{key} is {weights[key].shape} and not {tuple(shape)}"
            for key, shape in expected.items()
            if key in weights and weights[key].shape != tuple(shape)
        ],
    }
    found = [f"{len(keys)} {fault} ({_some(keys)})" for fault, keys in faults.items() if keys]
    if found:
        raise UserError(
            f"the weights do not fit the network: {'; '.join(found)}. Check that network, "
            "fc_type, embedding_size and image_size are those they were trained with."
        )


def check_finite(weights: Mapping[str, np.ndarray], origin: object) -> None:
    for key, array in weights.items():
        if not np.isfinite(array).all():
            raise UserError(
                f"{origin}: {key} holds NaN or infinity. Use a checkpoint from before it diverged."
            )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
