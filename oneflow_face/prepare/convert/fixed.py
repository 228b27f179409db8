"""A source as the user's fixes leave it: some images dropped, and some under another person."""

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.fixes import Fixes


class FixedImages(Images):
    """`fixes` count the rows of a source, of which `images` are `source_rows`."""

    def __init__(self, images: Images, source_rows: np.ndarray, fixes: Fixes) -> None:
        dropped = np.isin(source_rows, list(fixes.dropped))
        if len(images) and dropped.all():
            raise UserError(f"The fixes drop every image of {images.path}. Remove some of them.")
        self._images, self._rows = images, np.flatnonzero(~dropped)
        self.path, self.names = images.path, images.names
        self.labels = fixes.labels[source_rows[self._rows]]
        self.lengths = None if images.lengths is None else images.lengths[self._rows]
        people_before, people = (len(count_labels(each.labels)[0]) for each in (images, self))
        self.numbered = images.numbered and people == people_before
        self.skipped = [
            *images.skipped,
            *(
                Skipped(images.describe(row), fixes.dropped[int(source_rows[row])])
                for row in np.flatnonzero(dropped).tolist()
            ),
        ]
        self.counts = {
            "dropped": int(dropped.sum()),
            "merged": len(fixes.merged),
            "moved": fixes.moved,
        }

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self._images.read(self._rows[rows])

    def locate(self, row: int) -> str:
        return self._images.locate(int(self._rows[row]))

    def source_path(self, row: int) -> str:
        return self._images.source_path(int(self._rows[row]))
