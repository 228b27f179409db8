"""The pretrained backbone of `model_load_dir`, made ready for training."""

import logging
from dataclasses import asdict

import numpy as np
import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError
from oneflow_face.inference.model import check_shapes
from oneflow_face.models.folded import folded_norms, with_statistics
from oneflow_face.models.spec import ModelSpec, Weights, check_finite
from oneflow_face.training.init.embed_rows import embed_rows
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.open import choose_model, open_weights
from oneflow_face.weights.source import JOB_SETTINGS, ModelSource

log = logging.getLogger(__name__)

_STATISTICS_IMAGES, _STATISTICS_BATCH = 256, 16


def read_pretrained(
    path: str,
    spec: ModelSpec,
    settings: Settings,
    training_data: TrainingData,
    context: RankContext,
) -> tuple[ModelSpec, Weights]:
    """Read the backbone on rank 0 and broadcast it, so that no other node needs the file."""
    fields, data, group = {}, b"", context.group
    if group.rank == 0:
        source = ModelSource(choose_model(path).path, settings.network, options=JOB_SETTINGS)
        trained, weights = open_weights(source, like=spec)
        spec = spec.inheriting(trained)
        check_finite(weights, path)
        if backend_for(settings).loads_torch:  # Other engines find out as they load the weights.
            _check_weights_fit(spec, trained, weights, path)
        weights = measure_folded_norms(spec, weights, settings, training_data, context)
        fields, data = asdict(spec), model_bytes(trained, weights)
    fields, data = group.broadcast_object(fields), group.broadcast(data)
    return ModelSpec(**fields), safetensors.numpy.load(data)


def _check_weights_fit(spec: ModelSpec, trained: ModelSpec, weights: Weights, path: str) -> None:
    """Refuse weights of other shapes before the step compiles, and suggest settings that fit."""
    try:
        check_shapes(spec, weights, path)
    except UserError as error:
        keys = ("fc_type", "net_blocks", "embedding_size", "image_size")
        theirs = {key: getattr(trained, key) for key in keys}
        other = [f"{key}={value}" for key, value in theirs.items() if value != getattr(spec, key)]
        advice = f" The weights suggest {' and '.join(other)}." if other else ""
        raise UserError(f"{error}{advice}") from None


def measure_folded_norms(
    spec: ModelSpec,
    weights: Weights,
    settings: Settings,
    training_data: TrainingData,
    context: RankContext,
) -> Weights:
    """Measure statistics on training images for the BatchNorms that an exporter folded away.

    The returned weights give the same embeddings, and suit training on a batch's own statistics.
    """
    norms = folded_norms(spec, weights)
    can_measure = backend_for(settings).loads_torch
    if not norms or (settings.freeze_bn and not can_measure):
        return weights
    if not can_measure:
        raise UserError(
            f"{settings.model_load_dir} has BatchNorms without statistics, which only engine=torch "
            "measures. Start the run there and resume it on OneFlow, or set freeze_bn=True."
        )
    from oneflow_face.engines.torch.backbone.norm_inputs import NormInputs

    inputs = NormInputs(spec, weights, norms, settings.device, context.local_rank)
    # Datasets are stored person by person, so evenly spaced images show the most people.
    count = len(training_data)
    rows = np.linspace(0, count - 1, min(count, _STATISTICS_IMAGES), dtype=np.int64)
    seen = 0
    for batch in embed_rows(inputs, training_data, rows, spec.image_size, _STATISTICS_BATCH):
        seen += len(batch.rows)
        context.beat()
    if seen < 2:
        raise UserError(
            f"{settings.model_load_dir} has BatchNorms without statistics, and only {seen} of "
            f"{len(rows)} images can be read to measure them. Run `inspect --verify` on the data."
        )
    log.info("Measured the statistics of %d folded BatchNorms on %d images.", len(norms), seen)
    return with_statistics(spec, weights, inputs.statistics())
