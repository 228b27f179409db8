"""Crop a photo as the set was cropped on which a file's thresholds were measured.

A threshold holds only for that framing: a shift of 12 pixels in 112 can raise its FAR twentyfold.
No detector need be at hand when the set is measured, so the file keeps the set's blurred mean face.
A detector later finds that face's landmarks, which are the set's template.
"""

import logging
from contextlib import suppress

import numpy as np
from PIL import Image

from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.data.images.photo import Photo
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import Detector, NoFaceError
from oneflow_face.inference.embed import Embed, unit
from oneflow_face.inference.model import Model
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


def framed_for(model: Model, detector: Detector | None) -> Detector | None:
    """Return a detector that crops faces as the model's stored thresholds need them, if it has any.

    That is `detector` itself, unless the thresholds' set is off the usual template.
    """
    if not (detector and model.thresholds and model.thresholds.mean_face):
        return detector
    template = _template_of(bytes.fromhex(model.thresholds.mean_face), detector)
    if np.sqrt(np.square(template - TEMPLATE).sum(1).mean()) < _ON_TEMPLATE:
        return detector
    log.info(
        "Faces are cropped as the thresholds' set was, with their landmarks at %s in 112 pixels.",
        " ".join(f"{x:.0f},{y:.0f}" for x, y in template),
    )
    return detector.aligning_to(template)


def _template_of(mean_face: bytes, detector: Detector) -> np.ndarray:
    small = Image.frombytes("L", (MEAN_FACE_SIDE,) * 2, mean_face)
    face = np.asarray(small.resize((TEMPLATE_SIDE,) * 2).convert("RGB"))
    searches = []
    for margin in _MARGINS:
        padded = np.pad(face, ((margin, margin), (margin, margin), (0, 0)), mode="edge")
        with suppress(NoFaceError):
            landmarks = detector.find(Photo(padded))[0].landmarks
            searches.append(np.column_stack([landmarks.real, landmarks.imag]) - margin)
    if len(searches) <= len(_MARGINS) / 2:
        raise UserError(
            "the model's thresholds were measured on images that are not aligned faces, so they do "
            "not hold for those that a detector aligns. Export it again, with --thresholds-from "
            "aligned faces, or photos and --detector."
        )
    found = np.mean(searches, axis=0)
    centre = found.mean(0)
    return (found - centre) / _BLURRED_SCALE + centre + (0, _BLURRED_LIFT)
