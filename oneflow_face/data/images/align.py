"""Faces moved onto the ArcFace template by their five landmarks."""

import numpy as np

from oneflow_face.data.images.file import ImageError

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
    # Imported here, so that reading a list does not wait for image libraries.
    from PIL import Image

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


def misfit(landmarks: np.ndarray) -> np.ndarray:
    """How far each face's landmarks (..., 5, 2) stay from the template once aligned.

    It is the root mean square, in the template's pixels: about 3 for a frontal face, up to 15 for
    a profile, and 23 for points that have nothing of a face. NaN where they are all one point.
    """
    source, target = np.asarray(landmarks, np.float64) @ (1, 1j), TEMPLATE @ (1, 1j)
    source, target = source - source.mean(-1, keepdims=True), target - target.mean()
    with np.errstate(all="ignore"):
        explained = abs(source.conj() @ target) ** 2 / (abs(source) ** 2).sum(-1)
        return np.sqrt(abs(np.vdot(target, target).real - explained) / len(target))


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
