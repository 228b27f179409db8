"""Tiny engines on synthetic batches."""

from contextlib import closing

import numpy as np
import torch

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.training_data import SyntheticImages
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import DTYPES, Hardware
from oneflow_face.engines.torch.engine import TorchEngine

CLASSES = 11
TINY = {
    "network": "y1",
    "net_blocks": (1, 1, 1, 1),
    "image_size": 16,
    "embedding_size": 16,
    "num_classes": CLASSES,
    "precision": "fp32",
    "device": "cpu",
    "graph": False,
    "loss": "cosface",
    "loss_s": 8,
}
RATES = Rates(lr=1e-3, head_lr=1e-3)


class Rig:
    """An engine, and batches whose global size is 12 on any number of ranks."""

    def __init__(self, collectives=None, on="cpu", teacher=None, **changes):
        collectives = collectives or Collectives()
        batch = 12 // collectives.size // changes.get("gradient_acc", 1)
        counts = {"batch_size": batch, "device_num_per_node": collectives.size}
        self.settings = settings = Settings(**TINY | counts | changes)
        place = (collectives.rank, collectives.size) if settings.model_parallel else (0, 1)
        self.shard, self.rank = shard_of(CLASSES, *place), collectives.rank
        hardware = Hardware(torch.device(on), DTYPES[settings.precision], settings.graph)
        spec = spec_from_settings(settings)
        parts = settings, spec, self.shard, hardware, collectives, Phases()
        self.engine = TorchEngine(*parts, teacher=teacher)
        width = settings.embedding_size * settings.sub_centres
        for first, block in initial_centres(self.shard, width, 0):
            self.engine.load_rows(first, {"centres": block * 30})

    def batches(self, count):
        training_data = SyntheticImages(1000, CLASSES, self.settings.image_size, 0)
        with closing(Loader(self.settings, training_data, self.shard, self.rank)) as loader:
            return [next(loader) for _ in range(count)]

    def settle_statistics(self):
        """Frozen first statistics would let the activations fade to nothing."""
        warm = Rig(image_size=self.settings.image_size)
        for module in warm.engine._backbone.module.modules():
            module.momentum = 1.0
        warm.engine.step(warm.batches(1)[0], Rates(0, 0))
        self.engine.load_weights(warm.engine.weights())
        return self

    def train(self, steps=3, rates=RATES):
        for batch in self.batches(steps):
            self.engine.step(batch, rates)
        return self

    def state(self):
        engine = self.engine
        rows = engine.rows(self.shard.start, self.shard.stop)
        return engine.weights() | engine.optimiser_state() | rows


def gap(found, expected, prefix):
    """The distance between two states, over the tensors whose names start with `prefix`."""
    one, other = (
        np.concatenate([state[name].ravel() for name in expected if name.startswith(prefix)])
        for state in (found, expected)
    )
    return float(np.linalg.norm(one - other) / np.linalg.norm(other))


def differing(one, other):
    return {name for name in one if not np.array_equal(one[name], other[name])}
