"""Embedding some of a job's own images, before its first step."""

from collections.abc import Iterator

import numpy as np

from oneflow_face.data.images.decode import ImageError
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.inference.embed import Embed, EmbeddedBatch, embed_batches


def embed_rows(
    embed: Embed, training_data: TrainingData, rows: np.ndarray, image_size: int, batch_size: int
) -> Iterator[EmbeddedBatch]:
    """Embed those images, and skip the unreadable ones, which training will report later."""

    def load(row: int, out: np.ndarray) -> None:
        problems, _ = training_data.read([row], out[None])
        if problems:
            raise ImageError(problems[0])

    return embed_batches(
        embed, load, rows.tolist(), image_size, batch_size, leave_out=lambda _row, _error: None
    )
