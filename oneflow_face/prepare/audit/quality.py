"""Score how little an image looks like a face.

A model gives much the same few embeddings to everything that it cannot recognise. So some of the
dataset's pictures are degraded on purpose, and each image is scored by its highest cosines to them.
Embedding norms would not do: they say little, and differ from loss to loss.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from oneflow_face.data.datasets.images import Images
from oneflow_face.inference.embed import finite, unit
from oneflow_face.inference.model import Model
from oneflow_face.inference.search import search
from oneflow_face.inference.tile_device import HOST, TileDevice
from oneflow_face.prepare.audit.store import Store

_PICTURES = 24
_NEAREST = 4
_UNDER_ONE = 0.9999


def embed_degraded(images: Images, store: Store, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Embed degraded copies of a few pictures. Return the embeddings, and the person of each."""
    random = np.random.default_rng(0)
    pixels = np.empty((model.image_size, model.image_size, 3), np.uint8)
    embeddings, places = [], store.sample_by_person(_PICTURES, random)
    for place in places:
        images.load(int(store.rows[place]), pixels)
        embeddings.append(unit(finite(model.embed(np.stack(list(_degraded(pixels, random)))))))
    return np.concatenate(embeddings).astype(np.float32), store.people[places].repeat(
        len(embeddings[0])
    )


def junk_scores(
    store: Store, embeddings: np.ndarray, people: np.ndarray, device: TileDevice = HOST
) -> np.ndarray:
    """Score each place by its highest cosines to the result of `embed_degraded`.

    A picture of one colour scores 1, and an image that could not be loaded NaN.
    """
    scores = np.empty(len(store), np.float32)
    # A degraded picture may still resemble its person, so only other people's pictures count.
    has_others = len(np.unique(people)) > 1
    for chunk in store.chunks():
        labels = (store.people[chunk], people) if has_others else None
        nearest = search(
            store.embeddings[chunk], embeddings, _NEAREST, device=device, people=labels
        )
        highest = np.minimum(nearest.scores.mean(axis=1), _UNDER_ONE)
        scores[chunk] = np.where(store.signatures[chunk].any(axis=1), highest, 1)
    scores[~store.usable] = np.nan
    return scores


def _degraded(pixels: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the picture blurred, with its pixels shuffled, and in one colour."""
    image, side = Image.fromarray(pixels), int(random.integers(3, 7))
    yield np.asarray(image.resize((side, side)).resize(image.size))
    yield random.permutation(pixels.reshape(-1, 3)).reshape(pixels.shape)
    yield np.broadcast_to(pixels[0, 0], pixels.shape)
