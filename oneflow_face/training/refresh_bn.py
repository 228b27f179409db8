"""Taking BatchNorm's statistics afresh after the last step.

Running averages lag behind the weights, which ruins a very short run. They also describe augmented
images, and the model will be given plain ones.
"""

import logging
import math
from collections.abc import Iterator

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.order import SampleOrder
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Engine

log = logging.getLogger(__name__)

_IMAGES = 2048
_SMALLEST_BATCH = 16


def refresh_bn(
    settings: Settings, training_data: TrainingData, engine: Engine, context: RankContext
) -> None:
    """Measure the statistics on plain training images, which are the same on every rank."""
    count, side = len(training_data), settings.image_size
    size = max(settings.pass_batch, _SMALLEST_BATCH)
    order = SampleOrder(count, settings.seed, draw=training_data.draw)
    rows = order.images(0, math.ceil(min(count, _IMAGES) / size) * size)

    def batches() -> Iterator[np.ndarray]:
        for batch in rows.reshape(-1, size):
            images = np.empty((size, side, side, 3), np.uint8)
            training_data.read(batch.tolist(), images)  # An unreadable one is grey, as in training.
            context.beat()
            yield images

    engine.measure_statistics(batches())
    log.info(f"BatchNorm's statistics are taken afresh, from {len(rows):,} plain images.")
