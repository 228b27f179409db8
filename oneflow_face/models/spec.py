"""From settings to a ModelSpec, and whether weights fit it. No framework is imported."""

from collections.abc import Mapping, Sequence

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.weights.model_file import ModelSpec

_DROPOUT_OF_E = 0.4
_NAMES_SHOWN = 5


def spec_from_settings(settings: Settings) -> ModelSpec:
    usual_dropout = _DROPOUT_OF_E if settings.fc_type == "E" else 0.0
    return ModelSpec(
        network=settings.network,
        embedding_size=settings.embedding_size,
        fc_type=settings.fc_type or "",
        net_blocks=settings.net_blocks or (),
        image_size=settings.image_size,
        dropout=usual_dropout if settings.dropout is None else settings.dropout,
    )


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
