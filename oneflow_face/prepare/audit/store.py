"""The audit's cache. It lies on disk, so that an audit can be resumed and can outgrow memory."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import count_labels
from oneflow_face.system import atomic

SIGNATURE_SIDE = 12
FREQUENCIES = np.hypot(np.arange(SIGNATURE_SIDE)[:, None], np.arange(SIGNATURE_SIDE))
"""The spatial frequency of each coefficient of a signature."""
USABLE, UNREADABLE, NO_FACE, SEVERAL_FACES = 1, 2, 3, 4
RECORD = np.dtype(
    [
        ("stamp", "<u8"),  # A hash of the file and its landmarks.
        ("pixels", "<u8"),  # A hash of the pixels that the model saw.
        ("area", "<i4"),
        ("length", "<i4"),
        ("state", "u1"),  # This is 0 until the image is scanned.
    ]
)

_VERSION = 1
_CHUNK_ROWS = 4096
_SAME_MODEL = 0.9999


class Store:
    """Holds a record, a signature and an embedding for each image of one set.

    The images are sorted by label, so that every pass reads the files in order. A *place* is an
    index into that order, and a *row* is an index into the source. A *person* is an index into
    `labels`.
    """

    def __init__(self, folder: Path, labels: np.ndarray, width: int) -> None:
        self.folder, self.width = folder, width
        self.rows = np.argsort(labels, kind="stable")
        """The source's row at each place."""
        self.labels, counts = count_labels(labels)
        """Each person's label."""
        self.starts = np.append(0, np.cumsum(counts))
        self.people = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        """The person at each place."""
        self._types = {
            "signatures": np.dtype(("i1", (SIGNATURE_SIDE**2,))),
            "embeddings": np.dtype(("<f2", (width,))),
            "records": RECORD,
        }

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.rows.data)

    @cached_property
    def places(self) -> np.ndarray:
        """Map each row of the source to its place."""
        places = np.empty(len(self), np.uint32)
        places[self.rows] = np.arange(len(self), dtype=np.uint32)
        return places

    def prepare(self, facts: dict[str, Any], probes: np.ndarray) -> bool:
        """Create the files unless they can be reused, and say whether earlier work was discarded.

        The model is recognised by `probes`, its unit embeddings of fixed pictures, and not by its
        file.
        """
        facts = {"version": _VERSION, "images": len(self), "width": self.width, **facts}
        path = self.folder / "store.json"
        sizes = {
            self.folder / name: len(self) * kind.itemsize for name, kind in self._types.items()
        }
        is_reusable = False
        with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
            stored = json.loads(path.read_text(encoding="utf-8"))
            cosines = np.sum(probes * stored.pop("probes"), axis=1)
            whole = all(file.stat().st_size == size for file, size in sizes.items())
            same_model = not self.width or cosines.min() > _SAME_MODEL
            is_reusable = whole and stored == facts and same_model
        had_work = path.exists()
        if not is_reusable:
            for file in (path, *sizes):
                file.unlink(missing_ok=True)
        self.folder.mkdir(exist_ok=True)
        for file, size in sizes.items():
            file.touch()
            with atomic.writing_to(self.folder), file.open("r+b") as opened:
                # On a full tmpfs, even reading a hole through a map ends in SIGBUS.
                if size:
                    os.posix_fallocate(opened.fileno(), 0, size)
            atomic.sync(file)
        if not is_reusable:
            atomic.write_text(path, json.dumps(facts | {"probes": probes.tolist()}))
        return had_work and not is_reusable

    def write(self, start: int, **arrays: np.ndarray) -> None:
        """Write the arrays from the place `start` on, and sync each before the next.

        They do not go through the memory maps, which could not report a full disk.
        """
        for name, array in arrays.items():
            with atomic.writing_to(self.folder), (self.folder / name).open("r+b") as file:
                file.seek(start * self._types[name].itemsize)
                file.write(array.tobytes())
                file.flush()
                os.fsync(file.fileno())

    @cached_property
    def records(self) -> np.ndarray:
        return self._map("records")

    @cached_property
    def signatures(self) -> np.ndarray:
        return self._map("signatures")

    @cached_property
    def embeddings(self) -> np.ndarray:
        """Return the unit embeddings. An image that is not usable has zeros."""
        return self._map("embeddings") if self.width else np.empty((len(self), 0), np.float16)

    @cached_property
    def usable(self) -> np.ndarray:
        return np.isin(self.records["state"], (USABLE, SEVERAL_FACES))

    def chunks(self) -> Iterator[slice]:
        """Cut the places into slices of a few thousand, with no person cut in two."""
        cuts = np.unique(self.starts[self.people[::_CHUNK_ROWS]]).tolist()
        return map(slice, cuts, [*cuts[1:], len(self)])

    def places_of(self, person: int) -> np.ndarray:
        return np.arange(self.starts[person], self.starts[person + 1])

    def sample_by_person(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw places of usable images, so that every person is as likely as another."""
        counts = np.add.reduceat(self.usable, self.starts[:-1], dtype=np.int32)
        people = np.resize(random.permutation(np.flatnonzero(counts)), count)
        own = map(self.places_of, people.tolist())
        return np.array([random.choice(places[self.usable[places]]) for places in own])

    def label(self, place: int) -> int:
        return int(self.labels[self.people[place]])

    def _map(self, name: str) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, self._types[name], "r"))
