"""Images that are hardly faces.

A model gives much the same few embeddings to all that it cannot recognise, while their lengths say
little and differ from loss to loss. So some of the dataset's pictures are ruined on purpose, and
each image is scored by its highest cosines to those.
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


def ruins(images: Images, store: Store, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The ruined pictures' embeddings, and whose picture each was."""
    random, pixels = np.random.default_rng(0), np.empty((*(model.image_size,) * 2, 3), np.uint8)
    embeddings, people = [], []
    for place in store.sample_by_person(_PICTURES, random):
        images.load(int(store.rows[place]), pixels)
        embeddings.append(unit(finite(model.embed(np.stack(list(_ruined(pixels, random)))))))
        people += [store.people[place]] * len(embeddings[-1])
    return np.concatenate(embeddings).astype(np.float32), np.array(people)


def junk_scores(
    store: Store, embeddings: np.ndarray, people: np.ndarray, device: TileDevice = HOST
) -> np.ndarray:
    """By place, given the `ruins`. 1 for a picture of one colour, and NaN for one not loaded."""
    scores = np.empty(len(store), np.float32)
    # Something of the person may be left in a ruin, so their own count only if there are no others.
    has_others = len(np.unique(people)) > 1
    for run in store.runs():
        labels = (store.people[run], people) if has_others else None
        nearest = search(store.embeddings[run], embeddings, _NEAREST, device=device, people=labels)
        highest = np.minimum(nearest.scores.mean(axis=1), _UNDER_ONE)
        scores[run] = np.where(store.signatures[run].any(axis=1), highest, 1)
    scores[~store.sound] = np.nan
    return scores


def _ruined(pixels: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Blurred, as noise, and in one colour."""
    image, side = Image.fromarray(pixels), int(random.integers(3, 7))
    yield np.asarray(image.resize((side, side)).resize(image.size))
    yield random.permutation(pixels.reshape(-1, 3)).reshape(pixels.shape)
    yield np.broadcast_to(pixels[0, 0], pixels.shape)
