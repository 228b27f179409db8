"""A set's checksum, which tells two copies of a set apart.

It hashes the images' bytes, any landmarks, and how the images are paired or grouped by person. It
depends on no path or name. Exported files store it, so its definition must never change.
"""

from collections.abc import Iterable
from hashlib import sha256

import numpy as np

from oneflow_face.data.datasets.images import Images, map_images
from oneflow_face.distributed.context import RankContext
from oneflow_face.evaluation.arrays import all_gather_rows

_DIGITS = 32
_UNREADABLE = bytes(sha256().digest_size)


def image_digests(images: Images, context: RankContext) -> list[bytes]:
    """Hash every image. All ranks call this together, and each reads a share."""

    def digest(row: int, image: bytes) -> bytes:
        points = images.landmarks_of(row)
        return sha256(image if points is None else image + points.astype("<f4").tobytes()).digest()

    count, rank, size = len(images), context.rank, context.size
    rows, own = range(count * rank // size, count * (rank + 1) // size), bytearray()
    for found in map_images(images, rows, digest, "Checksum"):
        own += found if isinstance(found, bytes) else _UNREADABLE
        context.beat()
    gathered = all_gather_rows(context.group, [np.frombuffer(own, np.uint8)])
    return [row.tobytes() for row in gathered.reshape(count, -1)]


def checksum_of(items: Iterable[bytes]) -> str:
    """Hash some items, in any order."""
    return sha256(b"".join(sorted(sha256(item).digest() for item in items))).hexdigest()[:_DIGITS]


def by_person(digests: Iterable[bytes], labels: np.ndarray) -> list[bytes]:
    """Return an item for each person, which is made of the digests of their images."""
    people: dict[int, list[bytes]] = {}
    for label, digest in zip(labels.tolist(), digests, strict=True):
        people.setdefault(label, []).append(digest)
    return [b"".join(sorted(own)) for own in people.values()]
