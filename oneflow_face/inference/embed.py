"""The one loop that embeds images, for `embed`, evaluation and the first centres of a head."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from oneflow_face.data.images.decode import ImageError
from oneflow_face.errors import UserError

Embed = Callable[[np.ndarray], np.ndarray]
"""Maps uint8 RGB (n, size, size, 3) to raw float32 embeddings (n, width)."""
Load = Callable[[int, np.ndarray], bool | None]
"""Fills a uint8 square with the image of that row. True says that it had to be resized."""


@dataclass(frozen=True)
class EmbeddedBatch:
    rows: list[int]
    views: list[np.ndarray]
    """Raw embeddings (rows, width) of the images and then, if asked, of their mirror images."""
    resized: int


def embed_batches(
    embed: Embed,
    load: Load,
    rows: Sequence[int],
    image_size: int,
    batch_size: int,
    *,
    mirror: bool = False,
    leave_out: Callable[[int, Exception], None] | None = None,
    threads: int = 1,
) -> Iterator[EmbeddedBatch]:
    """Embed the images of `rows` in order, while `threads` load the next batch.

    An unreadable image is passed to `leave_out` with its error. Without that, the error is raised.
    """

    def attempt(row: int, out: np.ndarray) -> bool | Exception:
        try:
            return bool(load(row, out))
        except (ImageError, OSError) as error:
            # Its traceback would keep a decoded photo alive.
            return error.with_traceback(None)

    def load_batch(start: int) -> tuple[list[int], np.ndarray, int]:
        wanted = rows[start : start + batch_size]
        pixels = np.empty((len(wanted), image_size, image_size, 3), np.uint8)
        results = (workers.map if threads > 1 else map)(attempt, wanted, pixels)
        loaded: list[int] = []
        resized = 0
        for at, result in enumerate(results):
            if not isinstance(result, Exception):
                resized += result
                loaded.append(at)
            elif leave_out is None:
                raise result
            else:
                leave_out(wanted[at], result)
        readable = pixels if len(loaded) == len(wanted) else pixels[loaded]
        return [wanted[at] for at in loaded], readable, resized

    with ThreadPoolExecutor(threads) as workers, ThreadPoolExecutor(1) as loader:
        coming = loader.submit(load_batch, 0)
        for start in range(0, len(rows), batch_size):
            loaded, pixels, resized = coming.result()
            coming = loader.submit(load_batch, start + batch_size)
            if loaded:
                views = [pixels, pixels[:, :, ::-1].copy()] if mirror else [pixels]
                yield EmbeddedBatch(loaded, [embed(view) for view in views], resized)


def finite(embeddings: np.ndarray) -> np.ndarray:
    if not np.isfinite(embeddings).all():
        raise UserError(
            "the model gives NaN or infinity. Use a checkpoint from before it diverged."
        )
    return embeddings


def unit(vectors: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Scale each row to length 1. A row of zeros stays as it is."""
    vectors = vectors.astype(dtype)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)
    return vectors
