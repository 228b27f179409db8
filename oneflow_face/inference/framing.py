"""Crop a photo as the set was cropped on which a file's thresholds were measured.

A threshold holds only for that framing: a shift of 12 pixels in 112 can raise its FAR twentyfold.
No detector need be at hand when the set is measured, so the file keeps the set's blurred mean face.
A detector later finds that face's landmarks, which are the set's template.
"""

import logging

import numpy as np
from PIL import Image

from oneflow_face.data.images.align import TEMPLATE, similarity
from oneflow_face.data.images.photo import Photo
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import Detector, NoFaceError
from oneflow_face.inference.embed import Embed, unit
from oneflow_face.weights.onnx_metadata import MEAN_FACE_SIDE

log = logging.getLogger(__name__)

TEMPLATE_SIDE = 112
_SAMPLED_IMAGES = 1024
_MARGINS = range(0, 57, 8)
"""The mean face is searched with each of these borders, as one search errs by a few pixels."""
_BLURRED_SCALE, _BLURRED_LIFT = 0.94, 2.0
"""YuNet finds a mean face this much smaller and higher than the template that its faces lie on."""
_ON_TEMPLATE = 4
"""The estimate is only good to a few pixels, so one this near stands for the usual template."""


class MeanFace:
    """An `Embed` function that also keeps a random sample of the images that it is given."""

    def __init__(self, embed: Embed) -> None:
        self._embed, self._random = embed, np.random.default_rng(0)
        self._sample: list[tuple[float, np.ndarray, np.ndarray]] = []

    def __call__(self, images: np.ndarray) -> np.ndarray:
        embeddings = self._embed(images)
        for pixels, direction in zip(images, unit(embeddings), strict=True):
            small = Image.fromarray(pixels).convert("L").resize((MEAN_FACE_SIDE,) * 2)
            self._sample.append((self._random.random(), np.asarray(small), direction.copy()))
        self._sample = sorted(self._sample, key=lambda each: each[0])[:_SAMPLED_IMAGES]
        return embeddings

    def pixels(self, threshold: float) -> bytes:
        """Average the faces. Those that match each other share one weight, so no person shows."""
        _, faces, directions = map(np.array, zip(*self._sample, strict=True))
        matches = np.maximum((directions @ directions.T > threshold).sum(1), 1)
        return np.average(faces, axis=0, weights=1 / matches).round().astype(np.uint8).tobytes()


def template_of(mean_face: bytes, detector: Detector) -> np.ndarray | None:
    """Return the set's five landmarks in 112 pixels, or None if they are the usual template's."""
    small = Image.frombytes("L", (MEAN_FACE_SIDE,) * 2, mean_face)
    face = np.asarray(small.resize((TEMPLATE_SIDE,) * 2).convert("RGB"))
    try:
        found = np.mean([_landmarks_within(face, margin, detector) for margin in _MARGINS], axis=0)
    except NoFaceError:
        raise UserError(
            "the model's thresholds were measured on images that are not aligned faces, so they do "
            "not hold for those that a detector aligns. Export it again, with --thresholds-from "
            "aligned faces, or photos and --detector."
        ) from None
    centre = found.mean(0)
    points = (found - centre) / _BLURRED_SCALE + centre + (0, _BLURRED_LIFT)
    if np.sqrt(np.square(points - TEMPLATE).sum(1).mean()) < _ON_TEMPLATE:
        return None
    log.info("Faces are cropped as the thresholds' set was, which is off the usual template.")
    return points


def crop(
    image: bytes | np.ndarray, detector: Detector, template: np.ndarray, size: int
) -> np.ndarray:
    photo = Photo(image)
    scale, shift = similarity(_landmarks(photo, detector), template * (size / TEMPLATE_SIDE))
    return photo.view(scale, shift, size)


def _landmarks_within(face: np.ndarray, margin: int, detector: Detector) -> np.ndarray:
    padded = np.pad(face, ((margin, margin), (margin, margin), (0, 0)), mode="edge")
    return _landmarks(Photo(padded), detector) - margin


def _landmarks(photo: Photo, detector: Detector) -> np.ndarray:
    face, _ = detector.find(photo)
    return np.column_stack([face.landmarks.real, face.landmarks.imag])
