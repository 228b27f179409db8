"""A text file that lists image files, with their labels and landmarks."""

import logging
import os
from array import array
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.files import LooseImages, hashes_of
from oneflow_face.data.datasets.images import among, sample_rows
from oneflow_face.data.datasets.missing import check_missing
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.people import number_people
from oneflow_face.data.formats.image_folder import PathList, Skipped
from oneflow_face.data.formats.lists.image_list import ImageList
from oneflow_face.data.formats.lists.label_numbers import number_labels
from oneflow_face.data.formats.lists.landmarks import check_faces
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_NO_LANDMARKS = [float("nan")] * 10
_PROBES = 1000


class ListImages(LooseImages):
    kind = "list"

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("root", "label_column", "person_depth", "landmarks", "shared_names", "max_missing")

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        folder = Path(options.root).expanduser() if options.root else path.parent
        entries = ImageList(
            path,
            root=folder,
            label_column=options.label_column,
            labelled=options.labelled,
            person_depth=options.person_depth,
        )
        self.label_column = entries.label_column
        paths, lines, spellings, points = PathList(), array("q"), array("i"), array("f")
        firsts: dict[str, tuple[int, int]] = {}  # label as written -> (its number, first line)
        boxes = 0
        for entry in entries:
            if entry.landmarks:
                points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10) + entry.landmarks)
            paths.append(entry.path)
            lines.append(entry.line)
            spellings.append(firsts.setdefault(entry.label, (len(firsts), entry.line))[0])
            boxes += entry.has_only_box
        self.path, self.folder, self.paths, self._lines = path, folder, paths, np.asarray(lines)
        self._check_present(options)
        self.has_boxes = bool(boxes)
        if points:
            points.extend(_NO_LANDMARKS * (len(paths) - len(points) // 10))
            self.landmarks = np.asarray(points).reshape(-1, 5, 2)
        first_lines = {text: line for text, (_, line) in firsts.items()}
        merge = options.shared_names == "merge"
        numbers, self.names = number_labels(
            path, first_lines, lambda line: f"{path}, line {line}", merge_zeros=merge
        )
        if self.names:
            people, self.names = number_people(self.names.values(), path, options)
            numbers = people[numbers]
        self.labels, self.numbered = numbers[np.asarray(spellings)], not self.names
        self._drop_repeats()
        if self.landmarks is not None:
            self._not_faces = check_faces(self.landmarks, path)
        if options.labelled:
            log.info(
                f"{path}: the labels are from {self.label_column}, like "
                f"{next(iter(firsts))[:50]!r}: {len(self):,} images of "
                f"{len(np.unique(numbers)):,} people."
            )

    def locate(self, row: int) -> str:
        return f"{self.path}, line {self._lines[row]}: {self.paths[row]}"

    @property
    def pair_sets(self) -> list[Path]:
        """A list has no pair sets. It may lie anywhere, so those beside it need not be its own."""
        return []

    def _check_present(self, options: SourceOptions) -> None:
        """Look for a sample of the files, and for all of them if any of those is missing."""
        count = len(self.paths)

        def is_missing(row: int) -> bool:
            return not os.path.exists(self.file(row))  # noqa: PTH110 - Path's can raise.

        sample = sample_rows(count, _PROBES)
        if not (absent := list(filter(is_missing, sample))):
            return
        if len(absent) == len(sample):
            raise UserError(
                f"The images that {self.path} lists cannot be read ({self.file(0)}: no such "
                "file). Give the folder that its paths start from with --root, or move the list "
                "there."
            )
        missing = sum(map(is_missing, range(count)))
        problem = (
            f"{missing:,} of the {count:,} images that {self.path} lists are missing, such as "
            f"{self.file(absent[0])} (line {self._lines[absent[0]]}). "
            "Restore them, or check --root."
        )
        check_missing(missing, count, options, problem, spare=1)

    def _drop_repeats(self) -> None:
        """Keep the first mention of each face, so that none can land in two splits."""
        hashes = hashes_of(self.name, len(self))
        ordered = np.sort(hashes)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        firsts: dict[tuple[str, bytes], int] = {}
        repeats = []
        for row in np.flatnonzero(among(hashes, repeated)).tolist():
            # One photo may show several people, told apart by their landmarks.
            face = b"" if self.landmarks is None else self.landmarks[row].tobytes()
            first = firsts.setdefault((self.paths[row], face), row)
            if self.labels[first] != self.labels[row]:
                raise UserError(
                    f"{self.locate(row)} was listed with another label before "
                    f"({self.locate(first)}). Remove one of the two lines."
                )
            if first != row:
                repeats.append(row)
        if not repeats:
            return
        self.skipped = [Skipped(self.locate(row), "listed before") for row in repeats]
        kept, paths = np.delete(np.arange(len(self)), repeats), PathList()
        for row in map(int, kept):
            paths.append(self.paths[row])
        self.paths, self.labels, self._lines = paths, self.labels[kept], self._lines[kept]
        if self.landmarks is not None:
            self.landmarks = self.landmarks[kept]
