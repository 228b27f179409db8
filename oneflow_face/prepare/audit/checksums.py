"""The column `checksums` of `findings.csv`, by which `--fixes` notices a changed source.

A cell has one word for each image or person that its row names. The word joins a hash of the name
to a hash of the content, so a row that the user has pointed at another image is not mistaken for a
changed source.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.file import ImageError
from oneflow_face.prepare.audit.csv_names import PersonNames, portable, printable


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def file_hash(images: Images, row: int) -> int:
    """Hash an image's file. One that cannot be read gives 0."""
    try:
        return short_hash(images.image(row))
    except ImageError:
        return 0


class Checksums:
    """Computes the checksum of an image or a person.

    A caller that has read the files already passes `hash_of`, which returns a row's `file_hash`.
    """

    def __init__(
        self, images: Images, people: PersonNames, hash_of: Callable[[int], int] | None = None
    ) -> None:
        self._images, self._people = images, people
        self._hash_of = cache(hash_of or (lambda row: file_hash(images, row)))
        self.of_person = cache(self._of_person)

    def of_image(self, row: int) -> str:
        return _word(f"image {printable(self._images.name(row))}", self._hash_of(row))

    def _of_person(self, label: int) -> str:
        order, labels = self._by_label
        first, last = np.searchsorted(labels, np.array([label, label + 1], labels.dtype))
        content = sum(map(self._hash_of, order[first:last].tolist()))
        return _word(f"person {self._people.names[label]}", content)

    @cached_property
    def _by_label(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._images.labels, kind="stable")
        return order, self._images.labels[order].astype(np.int64)


def has_changed(cell: str, checksum: str) -> bool:
    """Say whether `cell` has a checksum for the same name, but none with the same content."""
    words = re.findall(r"h[0-9a-f]{6}-[0-9a-f]{8}", cell.lower())
    name = checksum.partition("-")[0]
    return checksum not in words and any(word.startswith(f"{name}-") for word in words)


def _word(name: str, content: int) -> str:
    # The letter keeps a spreadsheet from taking the word for a number or a date.
    return f"h{short_hash(portable(name).encode()) % 2**24:06x}-{content % 2**32:08x}"
