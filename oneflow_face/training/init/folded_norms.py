"""Statistics for the BatchNorms of imported weights that came without any."""

import logging

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.models.folded import folded_norms, with_statistics
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.training.init.embed_rows import embed_rows

log = logging.getLogger(__name__)

_IMAGES, _BATCH = 256, 16


def measure_folded_norms(
    spec: ModelSpec,
    weights: Weights,
    settings: Settings,
    training_data: TrainingData,
    context: RankContext,
) -> Weights:
    """Weights with the same embeddings, which a batch's own statistics no longer upset."""
    norms = folded_norms(spec, weights)
    if not norms or (settings.engine == "oneflow" and settings.freeze_bn):
        return weights
    if settings.engine == "oneflow":
        raise UserError(
            f"{settings.model_load_dir} has BatchNorms without statistics, which only engine=torch "
            "measures. Start the run there and resume it on OneFlow, or set freeze_bn=True."
        )
    from oneflow_face.engines.torch.backbone.norm_inputs import NormInputs

    inputs = NormInputs(spec, weights, norms, settings.device, context.local_rank)
    # Datasets are stored person by person, so even steps meet the most people.
    count = len(training_data)
    rows = np.linspace(0, count - 1, min(count, _IMAGES), dtype=np.int64)
    seen = 0
    for batch in embed_rows(inputs, training_data, rows, spec.image_size, _BATCH):
        seen += len(batch.rows)
        context.beat()
    if seen < 2:
        raise UserError(
            f"{settings.model_load_dir} has BatchNorms without statistics, and only {seen} of "
            f"{len(rows)} images can be read to measure them. Run `inspect --verify` on the data."
        )
    log.info("Measured the statistics of %d folded BatchNorms on %d images.", len(norms), seen)
    return with_statistics(spec, weights, inputs.statistics())
