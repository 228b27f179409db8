"""The interface that every command reads images through, whatever holds them."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.source_paths import SourcePaths, read_paths
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.system.console import progress
from oneflow_face.system.resources import rank_cpus

log = logging.getLogger(__name__)

_ROWS_PER_TASK = 32
_LABELS_AT_ONCE = 1 << 22

Result = TypeVar("Result")


class Images:
    """Labelled images, addressed by row. Any thread may read them.

    A source sets `kind`, `path` and `labels`, and defines `image`. The rest has defaults. For a
    subset or a changed view of other images, subclass `ImagesView`.
    """

    kind = "images"
    path: Path
    labels: np.ndarray
    numbered = True
    """Whether the labels came with the data, and so are worth keeping."""
    knows_people = True
    """Whether the labels stand for people. If not, each image has a label of its own."""
    meant_whole = False
    """Whether the images were packed with `--whole-images`."""
    lengths: np.ndarray | None = None
    """Each image's size in bytes. It is None for loose files, which may not even exist."""
    landmarks: np.ndarray | None = None
    """The five points of each face, (rows, 5, 2). They are NaN where an image has none."""
    has_boxes = False
    """Whether a list gave a box but no landmarks for some faces, which are then not cropped."""
    skipped: Sequence[Skipped] = ()
    metadata_records = 0
    packed: Path | None = None
    """The file or folder beside which `convert` would have stored the images' source paths."""
    load_threads = 1
    """How many threads are worth giving to `load`."""

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, row: int) -> bytes:
        """Return the bytes of an image file, or raise `ImageError`."""
        raise NotImplementedError

    def read(self, rows: np.ndarray) -> list[bytes]:
        return list(map(self.image, rows.tolist()))

    def photo(self, row: int) -> bytes | np.ndarray:
        """Return the whole picture as a file's bytes, or as uint8 RGB if it has no file."""
        return self.image(row)

    def load(self, row: int, out: np.ndarray) -> bool:
        """Fill a uint8 square with the image, and say whether it had to be resized."""
        # Imported here, so that a plain conversion does not wait for image libraries.
        from oneflow_face.data.images.align import align
        from oneflow_face.data.images.decode import decode, decode_into

        if (points := self.landmarks_of(row)) is None:
            return decode_into(self.image(row), out)
        out[...] = align(decode(self.image(row)), points, len(out), antialias=True)
        return False

    def landmarks_of(self, row: int) -> np.ndarray | None:
        if self.landmarks is None or np.isnan(self.landmarks[row, 0, 0]):
            return None
        return self.landmarks[row]

    def locate(self, row: int) -> str:
        """Say where the image is, for a message."""
        return f"{self.path}, image {row}"

    def describe(self, row: int) -> str:
        """Say where the image is and, if it is packed, which file it was made from."""
        made_from = self.packed and self.source_path(row)
        return f"{self.locate(row)} ({made_from})" if made_from else self.locate(row)

    def name(self, row: int) -> str:
        """Return the image's name in a list of results."""
        if path := self.source_path(row):
            return path
        label = int(self.labels[row])
        return f"{self.names.get(label, label)}/{row}"

    def source_path(self, row: int) -> str:
        """Return the path of the image's original file below its source, or "" if unknown."""
        return self._stored_paths[int(row)] if self._stored_paths else ""

    @property
    def has_paths(self) -> bool:
        return self._stored_paths is not None

    @cached_property
    def _stored_paths(self) -> SourcePaths | None:
        if self.packed is None or self.lengths is None:
            return None
        return read_paths(self.packed, self.lengths)

    @cached_property
    def names(self) -> Mapping[int, str]:
        """The name of each label that has one. It is read on demand, as there may be millions."""
        return {}

    @cached_property
    def num_classes(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def root(self) -> Path:
        """The folder that holds the dataset, and so its validation sets."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def pair_sets(self) -> list[Path]:
        found = self.root.glob("[!.]*.[bB][iI][nN]")
        return sorted(path for path in found if path.is_file())

    def check_labels(self, num_classes: int) -> None:
        """Refuse a head that has no row for some label."""
        if self.num_classes > num_classes:
            row = int(np.argmax(self.labels >= num_classes))
            raise UserError(
                f"{self.locate(row)}: the label is {self.labels[row]}, but "
                f"num_classes={num_classes} allows only 0 to {num_classes - 1}. Leave num_classes "
                f"unset or raise it to {self.num_classes}, or close gaps between the labels with "
                "`oneflow-face convert --renumber`."
            )


class EncodedImages(Images):
    """A sequence of image files, such as a pair set's. Each has a label of its own."""

    kind, knows_people = "pairs", False

    def __init__(self, path: Path, encoded: Sequence[bytes]) -> None:
        self.path, self.labels, self._encoded = path, np.arange(len(encoded)), encoded

    def image(self, row: int) -> bytes:
        return bytes(self._encoded[row])


class Reader(Images):
    """One kind of source. To add a kind, write a subclass and list it in `open.READERS`.

    The subclass defines `find`, `__init__` and `image`. If it sets `lengths`, `convert` copies its
    images unchanged. Otherwise they are checked, and resized where need be.
    """

    def __init__(self, path: Path, options: SourceOptions) -> None:
        raise NotImplementedError

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        """Return the path to open, if `path` is or holds a source of this kind. Be quick."""
        return None

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        """Name the fields of `SourceOptions` that can change what is read from `path`."""
        return ()

    @classmethod
    def sidecars(cls, path: Path) -> list[Path]:
        """List the other files that the source is read from. They need not exist.

        An automatic conversion is made again when `path` or one of these files changes.
        """
        return []


def sample_rows(count: int, most: int) -> list[int]:
    """Draw the same random rows every time, in order. Even steps could follow a pattern."""
    return sorted(random.Random(0).sample(range(count), min(count, most)))


def map_images(
    images: Images, rows: Sequence[int], work: Callable[[int, bytes], Result], title: str
) -> Iterator[Result | Skipped]:
    """Yield `work(row, image)` for each row in order, or why the image cannot be read."""

    def attempt(row: int) -> Result | Skipped:
        try:
            return work(row, images.image(row))
        except ImageError as error:
            return Skipped(images.locate(row), str(error))

    def task(start: int) -> list[Result | Skipped]:
        return [attempt(row) for row in rows[start : start + _ROWS_PER_TASK]]

    # More threads than cores, since each also waits for the disk.
    threads = min(16, 2 * rank_cpus())
    waiting: deque[Future[list[Result | Skipped]]] = deque()
    starts = deque(range(0, len(rows), _ROWS_PER_TASK))
    with ThreadPoolExecutor(threads) as pool, progress(title, len(rows)) as advance:
        while starts or waiting:
            while starts and len(waiting) < 2 * threads:
                waiting.append(pool.submit(task, starts.popleft()))
            results = waiting.popleft().result()
            advance(len(results))
            yield from results


def warn_of_scaling(count: int, size: int) -> None:
    """Warn of resized images, which may be loosely cropped even if they are no whole photos."""
    if count:
        log.warning(
            f"{count:,} images were scaled to fit {size}x{size}. "
            "Faces should be cropped and aligned as the training images were."
        )


def count_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels in use, in ascending order, and how many images each has."""
    if not _is_dense(labels):
        return np.unique(labels, return_counts=True)
    counts = np.zeros(int(labels.max()) + 1, np.int64)
    for start in range(0, len(labels), _LABELS_AT_ONCE):  # bincount copies its input as int64.
        counts += np.bincount(labels[start : start + _LABELS_AT_ONCE], minlength=len(counts))
    used = np.flatnonzero(counts)
    return used, counts[used]


def positions_in(used: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's position among the labels in use."""
    if not _is_dense(labels):
        return np.searchsorted(used, labels).astype(np.int32)
    table = np.zeros(used[-1] + 1, np.int32)
    table[used] = np.arange(len(used))
    return table[labels]


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Compute `np.isin` without making sorted copies of both arrays."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _is_dense(labels: np.ndarray) -> bool:
    """Tell whether a table with a row for every label up to the largest is affordable."""
    return len(labels) > 0 and labels.max() < 4 * len(labels)
