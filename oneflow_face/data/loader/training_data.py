"""Where a job's images come from: a dataset's parts, or noise."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.images.decode import ImageError, decode_into
from oneflow_face.data.loader.draw import WeightedDraw
from oneflow_face.seeds import Purpose, bits, generator

_BYTES_AT_ONCE = 8 << 20


class TrainingData(Protocol):
    fingerprint: str
    num_classes: int
    draw: WeightedDraw | None

    def __len__(self) -> int: ...

    def labels(self, images: np.ndarray) -> np.ndarray: ...

    def will_need(self, images: np.ndarray) -> None: ...

    def read(self, images: Sequence[int], out: np.ndarray) -> tuple[dict[int, str], int]:
        """Fill `out`, and return each unreadable image's error and the number of resized images.

        The errors are keyed by the index in `out`. Several threads call this at once.
        """


class StoredImages:
    def __init__(
        self,
        dataset: OFRecordImages,
        num_classes: int,
        class_ids: np.ndarray | None = None,
        draw: WeightedDraw | None = None,
    ) -> None:
        """`class_ids` maps each label to its class id. None means that the two are equal."""
        self.dataset, self._class_ids, self.draw = dataset, class_ids, draw
        self.fingerprint = dataset.fingerprint
        self.num_classes = num_classes

    def __len__(self) -> int:
        return len(self.dataset)

    def labels(self, images: np.ndarray) -> np.ndarray:
        labels = self.dataset.labels[images]
        return (labels if self._class_ids is None else self._class_ids[labels]).astype(np.int64)

    def will_need(self, images: np.ndarray) -> None:
        self.dataset.will_need(images)

    def read(self, images: Sequence[int], out: np.ndarray) -> tuple[dict[int, str], int]:
        problems, resized = {}, 0
        for place, (image, encoded) in enumerate(zip(images, self._encoded(images), strict=True)):
            try:
                resized += decode_into(encoded, out[place])
            except ImageError as error:
                # Without the folder, which differs between nodes, so that it is counted once.
                where = self.dataset.locate(image).removeprefix(f"{self.dataset.parts[0].parent}/")
                problems[place] = f"{where}: {error}"
                out[place] = 128
        return problems, resized

    def _encoded(self, images: Sequence[int]) -> Iterator[bytes]:
        """Read many images at once, as a short read between two decodes would queue for the GIL."""
        rows = np.array(images, np.int64)
        count = max(_BYTES_AT_ONCE // int(self.dataset.index.lengths[rows].max(initial=1)), 1)
        for first in range(0, len(rows), count):
            yield from self.dataset.read(rows[first : first + count])


class SyntheticImages:
    """Random pixels with labels spread over every class. Nothing is read or decoded."""

    _DISTINCT = 251
    draw: WeightedDraw | None = None

    def __init__(self, count: int, num_classes: int, image_size: int, seed: int) -> None:
        self.fingerprint = f"synthetic-{count}-{num_classes}"
        self.num_classes = num_classes
        self._count = count
        self._seed = seed
        shape = (self._DISTINCT, image_size, image_size, 3)
        self._pixels = generator(seed, Purpose.SYNTHETIC).integers(0, 256, shape, dtype=np.uint8)

    def __len__(self) -> int:
        return self._count

    def labels(self, images: np.ndarray) -> np.ndarray:
        noise = bits(self._seed, Purpose.SYNTHETIC, images)
        return (noise % np.uint64(self.num_classes)).astype(np.int64)

    def will_need(self, images: np.ndarray) -> None:
        """Do nothing, as the images are in memory already."""

    def read(self, images: Sequence[int], out: np.ndarray) -> tuple[dict[int, str], int]:
        out[:] = self._pixels[np.asarray(images) % self._DISTINCT]
        return {}, 0
