"""The state that a job starts from: a checkpoint, trained weights, or the seed."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.class_names import names_checksum, names_file_of, only_numbers
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.centres import CENTRE_STD, initial_centres
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.engines.select import open_engine
from oneflow_face.errors import UserError
from oneflow_face.inference.embed import unit
from oneflow_face.inference.model import check_shapes
from oneflow_face.models.spec import ModelSpec, Weights, check_finite
from oneflow_face.training.init import resume
from oneflow_face.training.init.embed_rows import embed_rows
from oneflow_face.training.init.folded_norms import measure_folded_norms
from oneflow_face.training.init.growth import Growth, check_resumable
from oneflow_face.training.init.resume import ACCUMULATOR
from oneflow_face.training.init.same_labels import check_synthetic, resumed_names
from oneflow_face.training.inputs import Inputs
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest, read_rows
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.open import choose_model, open_weights
from oneflow_face.weights.source import JOB_SETTINGS, ModelSource

log = logging.getLogger(__name__)

_IMAGES_PER_MEAN = 8
_CLASSES_AT_ONCE = 4096
_LABELS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Start:
    engine: Engine
    state: Manifest
    """Where the run stands, with this job's settings."""
    resumed_from: Path | None = None
    names_file: Path | None = None
    """The class names that the run keeps a copy of, unless its head grows."""


def begin_job(
    settings: Settings,
    inputs: Inputs,
    context: RankContext,
    checkpoints: resume.Candidates,
    teacher: Teacher | None = None,
) -> Start:
    training_data, shard, growth = inputs.training_data, inputs.shard, inputs.growth
    # Only rank 0 reads class names.
    dataset = inputs.dataset if context.rank == 0 else None
    named, names_file = growth or dataset, inputs.names_file
    state = Manifest(
        step=0,
        position=0,
        num_classes=training_data.num_classes,
        model=spec_from_settings(settings),
        fingerprint=training_data.fingerprint,
        names=names_checksum(named.names) if named else None,
        labels_are_ids=growth is not None and growth.ids is None,
        settings=settings.model_dump(mode="json"),
    )
    spec, weights = state.model, None
    source = str(growth.checkpoint) if growth else settings.model_load_dir
    if checkpoints:
        path, latest = checkpoints[0]
        check_resumable(settings, path, latest)
        resume.check_fit(latest, state)
        if settings.use_synthetic_data:
            check_synthetic(settings.same_labels, path, latest)
        elif dataset and not growth:
            names = resumed_names(settings.same_labels, path, latest, dataset)
            if only_numbers(dataset.names.values()) and not only_numbers(names.values()):
                names_file = names_file_of(path)
                state = state.model_copy(update={"names": names_checksum(names)})
        spec = spec.inheriting(latest.model)
    elif source:
        if growth and settings.use_synthetic_data:
            check_synthetic(settings.same_labels, growth.checkpoint, growth.manifest)
        spec, weights = _trained_backbone(source, spec, settings, training_data, context)
    state = state.model_copy(update={"model": spec})
    engine = open_engine(settings, spec, context, shard, training_data.num_classes, teacher)

    resumed_from, kept = None, growth.manifest.num_classes if growth else 0
    if checkpoints:
        resumed_from, saved = resume.load_latest(checkpoints, engine, shard, context)
        log.info("Resuming from %s.", resumed_from)
        resume.log_changes(saved, state)
        place = {"step": saved.step, "position": saved.position, "bad_images": saved.bad_images}
        state = state.model_copy(update=place | {"names": state.names or saved.names})
        kept = saved.kept_classes
    else:
        if weights is not None:
            try:
                engine.load_weights(weights)
            except UserError as error:
                raise UserError(f"{source}: {error}") from None
            new = "Optimiser" if growth else "Head"
            log.info(
                "The backbone is loaded in full from %s. %s and schedule are new.", source, new
            )
        _start_head(settings, inputs, engine, context)
    if settings.freeze_kept_centres:
        engine.freeze_rows(shard.start, np.ones(len(shard.split(kept)[0]), bool))
        log.info(f"The centres of the first {kept:,} classes are frozen.")
    return Start(engine, state.model_copy(update={"kept_classes": kept}), resumed_from, names_file)


def _start_head(settings: Settings, inputs: Inputs, engine: Engine, context: RankContext) -> None:
    new, width = inputs.shard, settings.embedding_size
    std = CENTRE_STD
    if growth := inputs.growth:
        old, new = inputs.shard.split(growth.manifest.num_classes)
        reader = resume.CheckpointReader(growth.checkpoint, growth.manifest, context)
        # Momentum belongs to the old run's rates, but a centre's experience carries over.
        held = engine.rows(inputs.shard.start, inputs.shard.start + 1)
        held = {name: held[name] for name in held.keys() & {"centres", ACCUMULATOR}}
        for first, rows in reader.rows(old):
            engine.load_rows(first, resume.with_state(rows, held, growth.manifest))
        length = context.group.broadcast_object(
            _usual_length(growth) if context.rank == 0 else None
        )
        std = length / width**0.5
        if context.rank == 0:
            growth.log_counts()
    for first, centres in initial_centres(new, width * settings.sub_centres, settings.seed, std):
        engine.load_rows(first, {"centres": centres})
        context.beat()
    if settings.head_init != "random":
        blocks = _mean_embeddings(settings, inputs.training_data, engine, new, context)
        for piece, means, counts in blocks:
            # A class with no image keeps its random centre, as do sub-centres after the first.
            rows, seen = engine.rows(piece.start, piece.stop), means.any(1)
            rows["centres"] = to_float32(rows["centres"])
            rows["centres"][seen, :width] = means[seen] * np.float32(std * width**0.5)
            if ACCUMULATOR in rows:
                rows[ACCUMULATOR][:, 0] = counts
            engine.load_rows(piece.start, rows)


def _usual_length(growth: Growth) -> float:
    """Of the kept centres. New ones get it too, as a centre's length sets how fast it turns."""
    sample = read_rows(growth.checkpoint, growth.manifest, 0, _CLASSES_AT_ONCE)
    centres = np.concatenate([to_float32(rows["centres"]) for _, rows in sample])
    lengths = np.linalg.norm(centres.reshape(-1, growth.manifest.embedding_size), axis=1)
    return float(np.median(lengths))


def _trained_backbone(
    path: str,
    spec: ModelSpec,
    settings: Settings,
    training_data: TrainingData,
    context: RankContext,
) -> tuple[ModelSpec, Weights]:
    """Rank 0 reads it, so that no other node needs the file."""
    fields, data, group = {}, b"", context.group
    if group.rank == 0:
        source = ModelSource(choose_model(path).path, settings.network, options=JOB_SETTINGS)
        trained, weights = open_weights(source, like=spec)
        spec = spec.inheriting(trained)
        check_finite(weights, path)
        if settings.engine == "torch":  # OneFlow's ranks have no torch, and find out on loading.
            _check_fit(spec, trained, weights, path)
        weights = measure_folded_norms(spec, weights, settings, training_data, context)
        fields, data = asdict(spec), model_bytes(trained, weights)
    return ModelSpec(**group.broadcast_object(fields)), safetensors.numpy.load(
        group.broadcast(data)
    )


def _check_fit(spec: ModelSpec, trained: ModelSpec, weights: Weights, path: str) -> None:
    """Before the step is compiled, and with the settings that would fit."""
    try:
        check_shapes(spec, weights, path)
    except UserError as error:
        keys = ("fc_type", "net_blocks", "embedding_size", "image_size")
        theirs = {key: getattr(trained, key) for key in keys}
        other = [f"{key}={value}" for key, value in theirs.items() if value != getattr(spec, key)]
        advice = f" The weights suggest {' and '.join(other)}." if other else ""
        raise UserError(f"{error}{advice}") from None


def _mean_embeddings(
    settings: Settings,
    training_data: TrainingData,
    engine: Engine,
    shard: Shard,
    context: RankContext,
) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
    """For pieces of the shard: each class's mean, of length 1 or 0, and of how many images."""
    found = []
    for span in Shard(0, len(training_data)).pieces(_LABELS_AT_ONCE):
        labels = training_data.labels(np.arange(span.start, span.stop))
        found.append(span.start + np.flatnonzero((labels >= shard.start) & (labels < shard.stop)))
    rows = np.concatenate(found)
    rows = rows[np.argsort(training_data.labels(rows), kind="stable")]
    classes = training_data.labels(rows)
    chosen = np.arange(len(rows)) - np.searchsorted(classes, classes) < _IMAGES_PER_MEAN
    rows, classes = rows[chosen], classes[chosen]

    for piece in shard.pieces(_CLASSES_AT_ONCE):
        sums = np.zeros((len(piece), settings.embedding_size), np.float32)
        counts = np.zeros(len(piece))
        first, end = np.searchsorted(classes, [piece.start, piece.stop])
        sizes = settings.image_size, settings.val_batch_size
        for batch in embed_rows(engine.embed, training_data, rows[first:end], *sizes):
            places = training_data.labels(np.array(batch.rows)) - piece.start
            np.add.at(sums, places, unit(batch.views[0], np.float32))
            np.add.at(counts, places, 1)
            context.beat()
        yield piece, unit(sums, np.float32), counts
