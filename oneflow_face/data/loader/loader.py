"""Batches, planned and decoded ahead of the step that uses them.

A batch is a pure function of the seed and the position in the run, so no rank asks another.
"""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.augment import Augmentation
from oneflow_face.data.loader.batch import Batch
from oneflow_face.data.loader.order import SampleOrder
from oneflow_face.data.loader.shard import Shard, sample_rows
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.system.cpus import rank_cpus

# The shuffle holds the GIL for a millisecond a call, and hardly longer for this many positions.
_ORDERED_AT_ONCE = 4096


def decode_threads(settings: Settings) -> int:
    share = rank_cpus(settings.device_num_per_node)
    return settings.decode_threads or min(share, 8)


def batches_ahead(settings: Settings) -> int:
    return decode_threads(settings) + 2


class Loader:
    """One rank's endless batches, for the steps after `step`, from `position` images into the run.

    Each thread makes whole batches, so that threads meet only when a batch is handed over.
    """

    def __init__(
        self,
        settings: Settings,
        training_data: TrainingData,
        shard: Shard,
        rank: int,
        step: int = 0,
        position: int = 0,
    ) -> None:
        self._settings = settings
        self._training_data = training_data
        self._shard = shard
        self._mine = slice(rank * settings.rank_batch, (rank + 1) * settings.rank_batch)
        self._order = SampleOrder(
            len(training_data), settings.seed, settings.shuffle, settings.shuffle_run
        )
        self._augmentation = Augmentation(settings)
        self._threads = ThreadPoolExecutor(decode_threads(settings), "decode")
        self._requests = self._request_from(step, position)
        self._ahead = deque(next(self._requests) for _ in range(batches_ahead(settings)))

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        self._ahead.append(next(self._requests))
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        # It refers back to the loader, whose batches would wait for the garbage collector.
        self._requests.close()

    def _request_from(self, step: int, position: int) -> Generator[Future[Batch], None, None]:
        batch = self._settings.global_batch
        count = max(_ORDERED_AT_ONCE // batch, 1) * batch
        while True:
            # The pool starts its tasks in order, so this one never queues behind those it holds up.
            ordered = self._threads.submit(self._order.images, position, position + count)
            for first in range(0, count, batch):
                step += 1
                yield self._threads.submit(self._make, step, position + first, ordered, first)
            position += count

    def _make(self, step: int, position: int, ordered: Future[np.ndarray], first: int) -> Batch:
        settings, mine = self._settings, self._mine
        everyones = ordered.result()[first : first + settings.global_batch]
        self._training_data.will_need(everyones[mine])
        labels = self._training_data.labels(everyones)
        rows, targets = sample_rows(self._shard, labels, settings.sample_rate, settings.seed, step)

        side = settings.image_size
        images = np.empty((settings.rank_batch, side, side, 3), np.uint8)
        reading = self._training_data.read(everyones[mine].tolist(), images)
        weights = np.ones(settings.rank_batch, np.float32)
        weights[list(reading.problems)] = 0
        self._augmentation.apply(images, position + np.arange(mine.start, mine.stop))
        return Batch(
            step=step,
            images=images,
            weights=weights,
            labels=labels,
            rows=rows,
            targets=targets,
            problems=tuple(reading.problems.values()),
            resized=reading.resized,
        )
