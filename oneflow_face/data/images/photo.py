"""A photo of any size, decoded only as finely as the views that are taken of it."""

import math
from contextlib import suppress

import numpy as np
from simplejpeg import decode_jpeg

from oneflow_face.data.images.align import warp
from oneflow_face.data.images.decode import decode, image_shape, opened, orientation


class Photo:
    """Places are x + iy in the pixels of the whole, upright picture."""

    def __init__(self, image: bytes | np.ndarray) -> None:
        """`image` is a file, of which only the header is read now, or uint8 RGB."""
        self._image, self._pixels = image, np.empty((0, 0, 3), np.uint8)
        self.height, self.width = (
            image.shape[:2] if isinstance(image, np.ndarray) else image_shape(image)
        )

    def view(self, scale: complex, shift: complex, width: int, height: int) -> np.ndarray:
        """uint8 RGB in which place z lies at `scale * z + shift`. Outside the photo it is black."""
        pixels = self._decoded(abs(scale))
        # A decoded pixel is the mean of a square of this side.
        side = 2 ** round(math.log2(self.width * self.height / (pixels.size / 3)) / 2)
        shift += scale * (side - 1) * (0.5 + 0.5j)
        return warp(pixels, scale * side, shift, (width, height), antialias=True)

    def _decoded(self, scale: float) -> np.ndarray:
        """With at least `scale` of the full resolution. Only the finest so far is kept."""
        # Scales are powers of two where that is possible, and rounding must not cost the next.
        divisor = next((each for each in (8, 4, 2) if each * scale < 1.001), 1)
        if len(self._pixels) < self.height / divisor:
            image = self._image
            self._pixels = image if isinstance(image, np.ndarray) else _decode(image, divisor)
        return self._pixels


def _decode(encoded: bytes, divisor: int) -> np.ndarray:
    """Upright. A JPEG is decoded `divisor` times smaller, which spares most of the work."""
    with opened(encoded) as image:
        # Many phones write MPO: a JPEG that is followed by a depth or gain map.
        scalable = image.format in ("JPEG", "MPO") and image.mode != "CMYK"
        turn, (width, height) = orientation(image), image.size
    # In a narrow picture, several scales round to the same size.
    if scalable and min(width, height) >= 64:
        with suppress(ValueError):  # `decode` forgives the flaw, or names it.
            size = {"min_width": -(-width // divisor), "min_height": -(-height // divisor)}
            return _upright(decode_jpeg(encoded, **size), turn)
    return decode(encoded)


def _upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """By the EXIF orientation, without a copy."""
    if turn >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
