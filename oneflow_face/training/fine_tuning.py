"""Starting from trained weights, with a new head."""

import dataclasses
import json

import numpy as np
import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.shard import Shard
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.engines.centres import CENTRE_STD
from oneflow_face.engines.interface import Engine
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.ranks.context import RankContext
from oneflow_face.ranks.group import Group
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.open import read_weights

_IMAGES_PER_MEAN = 8
_CLASSES_AT_ONCE = 4096


def inherit(spec: ModelSpec, trained: ModelSpec) -> ModelSpec:
    """`spec` with the details that no setting chooses, such as BatchNorm's epsilon."""
    details = ("bn_eps", "embedding_bn_eps", "input_std", "activation")
    return dataclasses.replace(spec, **{name: getattr(trained, name) for name in details})


def share_weights(path: str, network: str, group: Group) -> tuple[ModelSpec, Weights]:
    """Rank 0 reads them, so that no other node needs the file."""
    description, data = "", b""
    if group.rank == 0:
        spec, weights = read_weights(path, network)
        description = json.dumps(dataclasses.asdict(spec))
        data = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in weights.items()})
    fields = json.loads(group.announce(description))
    return ModelSpec(**fields), safetensors.numpy.load(group.broadcast(data))


def centre_on_means(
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
    images = np.flatnonzero((labels >= shard.start) & (labels < shard.stop))
    images = images[np.argsort(labels[images], kind="stable")]
    labels = labels[images]
    chosen = np.arange(len(labels)) - np.searchsorted(labels, labels) < _IMAGES_PER_MEAN
    images, labels = images[chosen], labels[chosen]
    side, width = settings.image_size, settings.embedding_size
    for piece in shard.pieces(_CLASSES_AT_ONCE):
        sums = np.zeros((len(piece), width), np.float32)
        first, end = np.searchsorted(labels, [piece.start, piece.stop])
        for start in range(first, end, settings.val_batch_size):
            batch = slice(start, min(start + settings.val_batch_size, end))
            pixels = np.empty((batch.stop - start, side, side, 3), np.uint8)
            unreadable = training_data.read(images[batch].tolist(), pixels).problems
            embeddings = _unit(engine.embed(pixels))
            embeddings[list(unreadable)] = 0
            np.add.at(sums, labels[batch] - piece.start, embeddings)
            context.beat()
        means = _unit(sums) * np.float32(CENTRE_STD * width**0.5)
        centres, seen = to_float32(engine.rows(piece.start, piece.stop)["centres"]), sums.any(1)
        centres[seen, :width] = means[seen]
        engine.load_rows(piece.start, {"centres": centres})


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-10)
