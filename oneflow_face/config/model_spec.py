"""The backbone that the settings describe."""

from oneflow_face.config.settings import ModelSettings
from oneflow_face.models.spec import ModelSpec

_DROPOUT_OF_E = 0.4


def spec_from_settings(settings: ModelSettings) -> ModelSpec:
    usual_dropout = _DROPOUT_OF_E if settings.fc_type == "E" else 0.0
    return ModelSpec(
        network=settings.network,
        embedding_size=settings.embedding_size,
        fc_type=settings.fc_type or "",
        net_blocks=settings.net_blocks or (),
        image_size=settings.image_size,
        dropout=usual_dropout if settings.dropout is None else settings.dropout,
    )
