"""Turning any image file into one that a dataset can hold: upright RGB at the dataset's size."""

import numpy as np
from simplejpeg import encode_jpeg

from oneflow_face.data.images.align import align
from oneflow_face.data.images.decode import (
    COMMON_FORMATS,
    decode,
    fit,
    is_plain_jpeg,
    opened,
    orientation,
)

JPEG_QUALITY = 95


def normalise(encoded: bytes, size: int, landmarks: np.ndarray | None = None) -> bytes:
    """Return `encoded` if it is sound, upright RGB of this size, and otherwise a new JPEG."""
    if landmarks is None and is_plain_jpeg(encoded, size):
        return encoded
    pixels = decode(encoded)
    if landmarks is not None:
        return encode(align(pixels, landmarks, size, antialias=True))
    if pixels.shape == (size, size, 3) and _is_plain_rgb(encoded):
        return encoded
    return encode(fit(pixels, size))


def encode(pixels: np.ndarray) -> bytes:
    """Encode uint8 RGB as a JPEG without chroma subsampling."""
    return encode_jpeg(np.ascontiguousarray(pixels), quality=JPEG_QUALITY, colorsubsampling="444")


def _is_plain_rgb(encoded: bytes) -> bool:
    with opened(encoded) as image:
        if image.format not in COMMON_FORMATS:  # The machine that trains may lack their decoder.
            return False
        return image.mode == "RGB" and orientation(image) == 1 and "transparency" not in image.info
