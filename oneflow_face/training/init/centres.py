"""The first centres of a new run: kept from an earlier head, random, or mean embeddings."""

from collections.abc import Iterator

import numpy as np

from oneflow_face.config.settings import ModelSettings, Settings
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.centres import CENTRE_STD, initial_centres
from oneflow_face.engines.interface import Engine
from oneflow_face.inference.embed import unit
from oneflow_face.training.init import resume
from oneflow_face.training.init.embed_rows import embed_rows
from oneflow_face.training.init.growth import Growth
from oneflow_face.training.init.inputs import Inputs
from oneflow_face.training.init.resume import ACCUMULATOR
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import read_rows

_IMAGES_PER_MEAN = 8
_CLASSES_AT_ONCE = 4096
_LABELS_AT_ONCE = 1 << 22


def init_centres(settings: Settings, inputs: Inputs, engine: Engine, context: RankContext) -> None:
    """Fill this rank's shard as `head_init` says. All ranks call this together."""
    new, width, std = inputs.shard, settings.embedding_size, CENTRE_STD
    if growth := inputs.growth:
        old, new = inputs.shard.split(growth.manifest.num_classes)
        reader = resume.CheckpointReader(growth.checkpoint, growth.manifest, context)
        # Momentum belongs to the old run's rates, so only AdaGrad's accumulator carries over.
        held = engine.rows(inputs.shard.start, inputs.shard.start + 1)
        held = {name: held[name] for name in held.keys() & {"centres", ACCUMULATOR}}
        for first, rows in reader.rows(old):
            engine.load_rows(first, resume.with_state(rows, held, growth.manifest))
        length = context.group.broadcast_object(
            _median_length(growth) if context.rank == 0 else None
        )
        std = length / width**0.5
        if context.rank == 0:
            growth.log_counts()
    for first, centres in initial_centres(new, width * settings.sub_centres, settings.seed, std):
        engine.load_rows(first, {"centres": centres})
        context.beat()
    if settings.head_init != "random":
        blocks = _mean_embeddings(
            settings, inputs.training_data, engine, new, context, batch_size=settings.val_batch_size
        )
        for piece, means, counts in blocks:
            # A class with no image keeps its random centre, as do sub-centres after the first.
            rows, seen = engine.rows(piece.start, piece.stop), means.any(1)
            rows["centres"] = to_float32(rows["centres"])
            rows["centres"][seen, :width] = means[seen] * np.float32(std * width**0.5)
            if ACCUMULATOR in rows:
                rows[ACCUMULATOR][:, 0] = counts
            engine.load_rows(piece.start, rows)


def _median_length(growth: Growth) -> float:
    """Return the median length of a sample of the kept centres.

    New centres get that length too, because a centre's length sets how fast it turns.
    """
    sample = read_rows(growth.checkpoint, growth.manifest, 0, _CLASSES_AT_ONCE)
    centres = np.concatenate([to_float32(rows["centres"]) for _, rows in sample])
    lengths = np.linalg.norm(centres.reshape(-1, growth.manifest.embedding_size), axis=1)
    return float(np.median(lengths))


def _mean_embeddings(
    settings: ModelSettings,
    training_data: TrainingData,
    engine: Engine,
    shard: Shard,
    context: RankContext,
    batch_size: int,
) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
    """Yield each piece of the shard, with its classes' mean embeddings and image counts.

    A mean has length 1, or length 0 if its class has no readable image.
    """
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
        for batch in embed_rows(
            engine.embed, training_data, rows[first:end], settings.image_size, batch_size
        ):
            places = training_data.labels(np.array(batch.rows)) - piece.start
            np.add.at(sums, places, unit(batch.views[0], np.float32))
            np.add.at(counts, places, 1)
            context.beat()
        yield piece, unit(sums, np.float32), counts
