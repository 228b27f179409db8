"""Faces moved onto the ArcFace template by their five landmarks."""

import math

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

_ALIASES_BELOW = 0.85


def align(
    image: np.ndarray, landmarks: np.ndarray, size: int = 112, *, antialias: bool = False
) -> np.ndarray:
    """Warp uint8 RGB bilinearly so that `landmarks` (5, 2) lie nearest to the template.

    With `antialias`, a face that shrinks to under half is smoothed first. The published benchmarks
    do not do that.
    """
    scale, shift = similarity(landmarks, TEMPLATE * (size / 112))
    return warp(image, scale, shift, size, antialias=antialias and abs(scale) < 0.5)


def warp(
    image: np.ndarray,
    scale: complex,
    shift: complex,
    size: int,
    *,
    antialias: bool = False,
) -> np.ndarray:
    """Return a square in which pixel z = x + iy lies at `scale * z + shift`.

    Bilinear sampling skips pixels as it shrinks, so with `antialias` they are averaged first.
    """
    # Imported here, so that reading a list does not wait for image libraries.
    from PIL import Image

    # Pillow maps output to input, and puts pixel centres at halves.
    half, back = 0.5 + 0.5j, 1 / scale
    origin = half - (half + shift) * back
    corners = origin + back * size * np.array([0, 1, 1j, 1 + 1j])
    reach = 2 + 3 * abs(back)  # The filters read this far beyond the corners.
    left, top = (max(0, int(axis.min() - reach)) for axis in (corners.real, corners.imag))
    right, bottom = (max(0, int(axis.max() + reach)) for axis in (corners.real, corners.imag))
    if not (region := image[top:bottom, left:right]).size:
        return np.zeros((size, size, 3), np.uint8)
    picture = Image.fromarray(region)
    origin -= complex(left, top)
    x = y = 1.0
    if antialias and abs(scale) < _ALIASES_BELOW:
        width, height = (math.ceil(side * abs(scale)) for side in picture.size)
        x, y = width / picture.width, height / picture.height
        picture = picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)
    # A black frame makes the edge fade out, where Pillow would repeat its last pixel.
    framed = picture.crop((-1, -1, picture.width + 1, picture.height + 1))
    to_x = (x * back.real, -x * back.imag, x * origin.real + 1)
    to_y = (y * back.imag, y * back.real, y * origin.imag + 1)
    affine, matrix = Image.Transform.AFFINE, to_x + to_y
    return np.asarray(framed.transform((size, size), affine, matrix, Image.Resampling.BILINEAR))


def misfit(landmarks: np.ndarray) -> np.ndarray:
    """Measure how far each face's landmarks (..., 5, 2) stay from the template once aligned.

    The result is the root mean square, in the template's pixels: about 3 for a frontal face, up to
    15 for a profile, and 23 for random points. It is NaN where all five points coincide.
    """
    source, target = np.asarray(landmarks, np.float64) @ (1, 1j), TEMPLATE @ (1, 1j)
    source, target = source - source.mean(-1, keepdims=True), target - target.mean()
    with np.errstate(all="ignore"):
        explained = abs(source.conj() @ target) ** 2 / (abs(source) ** 2).sum(-1)
        return np.sqrt(abs(np.vdot(target, target).real - explained) / len(target))


def similarity(landmarks: np.ndarray, template: np.ndarray) -> tuple[complex, complex]:
    """Solve `template = scale * landmarks + shift` by least squares, with points as x + iy."""
    if np.shape(landmarks) != (5, 2) or not np.isfinite(landmarks).all():
        raise ImageError("the landmarks are not five finite (x, y) points")
    source, target = np.asarray(landmarks, np.float64) @ (1, 1j), template @ (1, 1j)
    centred = source - source.mean()
    covariance = np.vdot(centred, target - target.mean())
    if abs(covariance) < 1e-6:
        raise ImageError("the five landmarks all lie on one point")
    scale = covariance / np.vdot(centred, centred)
    return complex(scale), complex(target.mean() - scale * source.mean())
