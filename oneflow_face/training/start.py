"""The state that a job starts from: a checkpoint, trained weights, or the seed."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.class_names import check_checkpoint_names, names_checksum
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.decode import ImageError
from oneflow_face.data.loader.shard import Shard
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.engines.centres import CENTRE_STD, initial_centres
from oneflow_face.engines.interface import Engine
from oneflow_face.engines.select import open_engine
from oneflow_face.errors import UserError
from oneflow_face.inference.embed import embed_batches, unit
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.ranks.context import RankContext
from oneflow_face.ranks.group import Group
from oneflow_face.training.checkpoints import resuming
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.open import choose_model, open_weights

log = logging.getLogger(__name__)

_IMAGES_PER_MEAN = 8
_CLASSES_AT_ONCE = 4096


@dataclass(frozen=True)
class Start:
    engine: Engine
    state: Manifest
    """Where the run stands, with this job's settings."""
    resumed_from: Path | None = None


def start_job(
    settings: Settings,
    training_data: TrainingData,
    shard: Shard,
    context: RankContext,
    checkpoints: resuming.Candidates,
    named: Images | None,
) -> Start:
    """`named` is the dataset with its class names, which only rank 0 needs."""
    state = Manifest(
        step=0,
        position=0,
        num_classes=training_data.num_classes,
        model=spec_from_settings(settings),
        fingerprint=training_data.fingerprint,
        names=names_checksum(named.names) if named else None,
        settings=settings.model_dump(mode="json"),
    )
    spec, weights, source = state.model, None, settings.model_load_dir
    if checkpoints:
        path, latest = checkpoints[0]
        resuming.check_fit(latest, state)
        if named:
            check_checkpoint_names(path, latest, named)
        spec = _inherit(spec, latest.model)
    elif source:
        trained, weights = _broadcast_weights(source, settings.network, context.group)
        spec = _inherit(spec, trained)
    state = state.model_copy(update={"model": spec})
    engine = open_engine(settings, spec, context, shard, training_data.num_classes)

    if checkpoints:
        path, saved = resuming.load_latest(checkpoints, engine, shard, context)
        log.info("Resuming from %s.", path)
        resuming.log_changes(saved, state)
        kept = {"step": saved.step, "position": saved.position, "bad_images": saved.bad_images}
        kept["names"] = state.names or saved.names
        return Start(engine, state.model_copy(update=kept), path)

    if weights is not None:
        try:
            engine.load_weights(weights)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        log.info("The backbone is loaded in full from %s. Head and schedule are new.", source)
    width = settings.embedding_size * settings.sub_centres
    for first, centres in initial_centres(shard, width, settings.seed):
        engine.load_rows(first, {"centres": centres})
    if settings.head_init == "mean":
        _centre_on_means(settings, training_data, engine, shard, context)
    return Start(engine, state)


def _inherit(spec: ModelSpec, trained: ModelSpec) -> ModelSpec:
    """`spec` with the details that no setting chooses, such as BatchNorm's epsilon."""
    details = ("bn_eps", "embedding_bn_eps", "input_std", "activation")
    return replace(spec, **{name: getattr(trained, name) for name in details})


def _broadcast_weights(path: str, network: str, group: Group) -> tuple[ModelSpec, Weights]:
    """Rank 0 reads them, so that no other node needs the file."""
    fields, data = {}, b""
    if group.rank == 0:
        spec, weights = open_weights(choose_model(path).path, network)
        fields, data = asdict(spec), model_bytes(spec, weights)
    return ModelSpec(**group.announce(fields)), safetensors.numpy.load(group.broadcast(data))


def _centre_on_means(
    settings: Settings,
    training_data: TrainingData,
    engine: Engine,
    shard: Shard,
    context: RankContext,
) -> None:
    """Point each centre at the mean embedding of a few of its class's images.

    It keeps the length of a random centre, which sets how fast it moves. A class with no image
    keeps its random centre, as do sub-centres after the first.
    """
    labels = training_data.labels(np.arange(len(training_data)))
    rows = np.flatnonzero((labels >= shard.start) & (labels < shard.stop))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    place_in_class = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    rows = rows[place_in_class < _IMAGES_PER_MEAN]
    classes, width = labels[rows], settings.embedding_size

    def load(row: int, out: np.ndarray) -> None:
        problems, _ = training_data.read([row], out[None])
        if problems:
            raise ImageError(problems[0])

    for piece in shard.pieces(_CLASSES_AT_ONCE):
        sums = np.zeros((len(piece), width), np.float32)
        first, end = np.searchsorted(classes, [piece.start, piece.stop])
        for batch in embed_batches(
            engine.embed,
            load,
            rows[first:end].tolist(),
            settings.image_size,
            settings.val_batch_size,
            leave_out=lambda _row, _error: None,  # Training names them when it meets them.
        ):
            np.add.at(sums, labels[batch.rows] - piece.start, unit(batch.views[0], np.float32))
            context.beat()
        means = unit(sums, np.float32) * np.float32(CENTRE_STD * width**0.5)
        centres, seen = to_float32(engine.rows(piece.start, piece.stop)["centres"]), sums.any(1)
        centres[seen, :width] = means[seen]
        engine.load_rows(piece.start, {"centres": centres})
