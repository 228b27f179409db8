"""A source as the user's fixes leave it: some images dropped, and some under another person."""

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.fixes import Fixes


class FixedImages(ImagesView):
    """`fixes` refer to the rows of the audited source, and `source_rows` gives each image's."""

    def __init__(self, images: Images, source_rows: np.ndarray, fixes: Fixes) -> None:
        dropped = np.isin(source_rows, list(fixes.dropped))
        if len(images) and dropped.all():
            raise UserError(f"The fixes drop every image of {images.path}. Remove some of them.")
        super().__init__(images, np.flatnonzero(~dropped))
        self.labels = fixes.labels[source_rows[~dropped]]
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
