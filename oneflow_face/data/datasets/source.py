"""Labelled images from anywhere, addressed by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.image_folder import Skipped


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    labels: np.ndarray
    read: Callable[[np.ndarray], list[bytes]]
    """The image files at these rows. Any thread may call it."""
    locate: Callable[[int], str]
    lengths: np.ndarray | None = None
    """Each image's bytes. None for loose files, which are unchecked and may not even exist."""
    names: Mapping[int, str] | None = None
    numbered: bool = True
    """Whether the labels came with the data, and so are worth keeping."""
    landmarks: np.ndarray | None = None
    """(rows, 5, 2), NaN where an image has none."""
    paths: Callable[[int], str] | None = None
    """A loose file's relative path."""
    pair_sets: Sequence[Path] = ()
    skipped: Sequence[Skipped] = ()
    metadata_records: int = 0
    part_counts: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, row: int) -> bytes:
        return self.read(np.array([row]))[0]


def pair_sets_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.glob("*.[bB][iI][nN]")
        if path.is_file() and not path.name.startswith(".")
    )
