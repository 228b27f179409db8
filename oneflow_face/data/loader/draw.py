"""How often each image is drawn, under `class_balance` and `source_weights`.

A person of n images has the weight n^(1 - class_balance), which their images share equally. The
weights are laid end to end on [0, 1), and an epoch of N images takes N evenly spaced points from
that line. So every person, and every image, gets their expected count in each epoch, to within one.
"""

import math
import zlib

import numpy as np

from oneflow_face.config.settings import DataSettings
from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.origins import Origins, read_origins

BYTES_PER_IMAGE = 12
"""What a rank holds while it sorts the images by person. A third of that stays."""
BYTES_PER_CLASS = 48


class WeightedDraw:
    def __init__(self, labels: np.ndarray, weights: np.ndarray) -> None:
        """`weights` has a value for each label that is in use, in ascending order."""
        self.weights = weights
        self._counts = count_labels(labels)[1]
        self._first_rows = np.cumsum(self._counts) - self._counts
        self._rows = np.argsort(labels, kind="stable").astype(np.min_scalar_type(len(labels)))
        ends = np.cumsum(weights)
        self._bounds = np.concatenate([[0], ends / ends[-1]])

    @property
    def checksum(self) -> int:
        """Ranks that agree on this draw the same images."""
        return zlib.crc32(self._bounds.data)

    def images_at(self, points: np.ndarray) -> np.ndarray:
        """Return the image at each point of [0, 1)."""
        points = np.minimum(points, np.nextafter(1, 0))  # The last one may have been rounded up.
        people = np.searchsorted(self._bounds, points, side="right") - 1
        start, stop, counts = self._bounds[people], self._bounds[people + 1], self._counts[people]
        within = np.minimum(((points - start) / (stop - start) * counts).astype(int), counts - 1)
        return self._rows[self._first_rows[people] + within].astype(np.int64)


def open_draw(settings: DataSettings, dataset: OFRecordImages) -> WeightedDraw | None:
    """Return None if each image is drawn equally often."""
    if not settings.has_weighted_draw:
        return None
    weights = person_weights(count_labels(dataset.labels)[1], settings.class_balance)
    if settings.source_weights:
        origins = read_origins(dataset)
        shares = np.array(origins.weights(settings.source_weights))
        weights *= (shares / shares.max() / origins.totals(weights))[origins.of_people]
    return WeightedDraw(dataset.labels, weights)


def person_weights(counts: np.ndarray, balance: float) -> np.ndarray:
    """Return counts^(1 - balance), rounded to float32, as CPUs differ in a power's last bit."""
    distinct, places = np.unique(counts, return_inverse=True)
    powers = np.array([math.pow(count, 1 - balance) for count in distinct.tolist()], np.float32)
    return powers.astype(np.float64)[places]


def source_shares(
    dataset: OFRecordImages, origins: Origins, draw: WeightedDraw | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each source's share of the images, and its share of the draw."""
    images = origins.totals(count_labels(dataset.labels)[1])
    drawn = origins.totals(draw.weights) if draw else images
    return images / images.sum(), drawn / drawn.sum()
