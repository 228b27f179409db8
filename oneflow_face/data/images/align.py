"""Faces moved onto the ArcFace template by their five landmarks."""

import numpy as np
from PIL import Image

from oneflow_face.data.images.decode import ImageError

TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)
"""(x, y) in a 112-pixel square: the eyes, the nose and the mouth's corners, left before right."""


def align(image: np.ndarray, landmarks: np.ndarray, size: int = 112) -> np.ndarray:
    """Warp uint8 RGB bilinearly so that `landmarks` (5, 2) lie nearest to the template."""
    scale, shift = _similarity(landmarks, TEMPLATE * (size / 112))
    # Pillow maps output to input, and puts pixel centres at halves. The frame adds one more.
    half = 0.5 + 0.5j
    back = 1 / scale
    origin = -(half + shift) * back + half + (1 + 1j)
    matrix = (back.real, -back.imag, origin.real, back.imag, back.real, origin.imag)
    # A black frame makes the edge fade out, where Pillow would repeat its last pixel.
    framed = Image.fromarray(image).crop((-1, -1, image.shape[1] + 1, image.shape[0] + 1))
    warped = framed.transform(
        (size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    return np.asarray(warped)


def _similarity(landmarks: np.ndarray, template: np.ndarray) -> tuple[complex, complex]:
    """The least-squares `template = scale * landmarks + shift`, with points as x + iy."""
    if np.shape(landmarks) != (5, 2) or not np.isfinite(landmarks).all():
        raise ImageError("the landmarks are not five finite (x, y) points")
    source, target = np.asarray(landmarks, np.float64) @ (1, 1j), template @ (1, 1j)
    centred = source - source.mean()
    covariance = np.vdot(centred, target - target.mean())
    if abs(covariance) < 1e-6:
        raise ImageError("the five landmarks all lie on one point")
    scale = covariance / np.vdot(centred, centred)
    return complex(scale), complex(target.mean() - scale * source.mean())
