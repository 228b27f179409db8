"""Batches, planned and decoded ahead of the step that uses them.

A batch is a pure function of the seed and the position in the run, so no rank asks another.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import DatasetChangedError
from oneflow_face.data.loader.augment import Augmentation
from oneflow_face.data.loader.order import SampleOrder
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.distributed.shard import Shard, sample_rows
from oneflow_face.system.resources import rank_cpus

# The shuffle holds the GIL for a millisecond a call, and hardly longer for this many positions.
_ORDERED_AT_ONCE = 4096
_NOTICE = 2
"""A failure is reported so many steps early, as ranks on GPUs take one more before they save."""


@dataclass(frozen=True)
class Batch:
    step: int
    """The step's number, counted from 1."""
    images: np.ndarray
    """This rank's images: uint8 RGB, (batch, size, size, 3)."""
    weights: np.ndarray
    """float32 (batch,): 1, or 0 for a spare place or an image that could not be read."""
    labels: np.ndarray
    """int64 (ranks * batch,): every rank's class ids, in rank order."""
    rows: np.ndarray | None
    """int64, ascending: the rows of this rank's shard that take part. None means all."""
    targets: np.ndarray
    """int64 (ranks * batch,): where each label is among those rows, or -1 in another shard."""
    problems: tuple[str, ...] = ()
    """One message for each image that could not be read."""
    resized: int = 0
    """How many of the images were stored at another size."""
    failure: str | None = None
    """The reason why the batches are about to end. This batch itself is sound."""


def decode_threads(settings: Settings) -> int:
    share = rank_cpus(settings.device_num_per_node)
    return settings.decode_threads or min(share, 8)


def batches_ahead(settings: Settings) -> int:
    return decode_threads(settings) + 2


def batch_places(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Return which image of a step fills each place, and its weight. Both are (ranks, places).

    If the global batch does not divide, a rank's spare places repeat the next rank's images with
    weight 0. BatchNorm then sees only real images, and the step has no other labels.
    """
    total, ranks = settings.global_batch, settings.world_size
    counts = total // ranks + (np.arange(ranks)[:, None] < total % ranks)
    places = np.arange(settings.rank_batch)
    return (counts.cumsum(0) - counts + places) % total, (places < counts).astype(np.float32)


class Loader(Iterator[Batch]):
    """An endless iterator over one rank's batches.

    It starts after `step`, at `position` images into the run. Each thread makes whole batches, so
    threads synchronise only when a batch is handed over.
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
        places, weights = batch_places(settings)
        self._places, self._own, self._weights = places.ravel(), places[rank], weights[rank]
        self._order = SampleOrder(
            len(training_data),
            settings.seed,
            shuffle=settings.shuffle,
            run=settings.shuffle_run,
            draw=training_data.draw,
        )
        self._augmentation = Augmentation(settings, settings.seed, mirror=settings.mirror)
        self._threads = ThreadPoolExecutor(decode_threads(settings), "decode")
        self._requests = self._request_from(step, position)
        self._ahead = deque(next(self._requests) for _ in range(batches_ahead(settings)))

    def __next__(self) -> Batch:
        self._ahead.append(next(self._requests))
        batch = self._ahead.popleft().result()
        for coming in islice(self._ahead, _NOTICE):
            if isinstance(error := coming.exception(), DatasetChangedError):
                return replace(batch, failure=str(error))
        return batch

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        # The generator refers to the loader, and that cycle would keep the batches in memory.
        self._requests.close()

    def _request_from(self, step: int, position: int) -> Generator[Future[Batch], None, None]:
        batch = self._settings.global_batch
        count = max(_ORDERED_AT_ONCE // batch, 1) * batch
        while True:
            # The pool starts tasks in order, so the shuffle runs before the batches that await it.
            ordered = self._threads.submit(self._order.images, position, position + count)
            for first in range(0, count, batch):
                step += 1
                yield self._threads.submit(self._make, step, position + first, ordered, first)
            position += count

    def _make(self, step: int, position: int, ordered: Future[np.ndarray], first: int) -> Batch:
        settings, own = self._settings, self._own
        global_images = ordered.result()[first : first + settings.global_batch]
        self._training_data.will_need(global_images[own])
        labels = self._training_data.labels(global_images[self._places])
        rows, targets = sample_rows(self._shard, labels, settings.sample_rate, settings.seed, step)

        side = settings.image_size
        images = np.empty((settings.rank_batch, side, side, 3), np.uint8)
        problems, resized = self._training_data.read(global_images[own].tolist(), images)
        weights = self._weights.copy()
        weights[list(problems)] = 0
        self._augmentation.apply(images, position + own)
        return Batch(
            step=step,
            images=images,
            weights=weights,
            labels=labels,
            rows=rows,
            targets=targets,
            problems=tuple(problems.values()),
            resized=resized,
        )
