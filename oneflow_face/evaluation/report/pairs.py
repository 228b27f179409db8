"""The charts and the hardest pairs of one set, for the reports of `eval` and of a training run."""

from dataclasses import dataclass

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.errors import UserError
from oneflow_face.evaluation.scored_pairs import ScoredPairs
from oneflow_face.pages.charts import Chart
from oneflow_face.pages.page import THUMBNAIL, thumbnail

Picture = tuple[str | None, str]
"""An image's `src`, if it can still be read, and its name."""


@dataclass(frozen=True)
class PairSection:
    charts: list[Chart]
    hardest: dict[str, list[tuple[list[Picture], str]]]
    """The cards under each heading, as the macro `hardest_pairs` takes them."""


def pair_section(
    pairs: ScoredPairs,
    count: int,
    other: ScoredPairs | None = None,
    threshold: float | None = None,
) -> PairSection:
    """Show `count` pairs of each kind. The charts include the curves of the `other` model."""
    models = {"this model": pairs, "the other": other} if other else {"": pairs}
    hardest = {
        heading: [
            ([_picture(pairs.images, int(row)) for row in rows if row >= 0], caption)
            for rows, caption in cards
        ]
        for heading, cards in pairs.cards(count).items()
    }
    marked = pairs.best_threshold if threshold is None else threshold
    return PairSection(pairs.charts(models, marked), hardest)


def _picture(images: Images, row: int) -> Picture:
    pixels = np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8)
    name = images.name(row)
    if images.packed and not images.source_path(row):
        name = f"{images.packed.name}, {name}"  # The set is the only file that the image has.
    try:
        images.load(row, pixels)
    except (UserError, OSError):
        # An image that has gone since it was scored should not cost the user the figures.
        return None, name
    return thumbnail(pixels), name
