"""A photo of any size, decoded only as finely as the views that are taken of it."""

from contextlib import suppress

import numpy as np
from PIL import Image
from simplejpeg import decode_jpeg

from oneflow_face.data.images.align import warp
from oneflow_face.data.images.decode import decode, image_shape, opened, orientation

_QUARTER_TURNS = (0, 0, 2, 2, 1, 3, 3, 1)
"""Anticlockwise, for the EXIF orientations 1 to 8. Some are mirrored first."""
_MIRRORED = (2, 4, 5, 7)


class Photo:
    """Places are x + iy in the pixels of the whole, upright picture.

    A JPEG's pixels stay as they are stored, since turning all of them costs more than decoding.
    """

    def __init__(self, image: bytes | np.ndarray) -> None:
        """`image` is a file, of which only the header is read now, or uint8 RGB."""
        self._image, self._pixels, self._turns = image, np.empty((0, 0, 3), np.uint8), 0
        self._divisor = 0
        """The side of the square that a decoded pixel stands for."""
        self.height, self.width = (
            image.shape[:2] if isinstance(image, np.ndarray) else image_shape(image)
        )

    def scaled(self, scale: float) -> np.ndarray:
        """All of it, as uint8 RGB."""
        self._decode(scale)
        pixels, factor = self._pixels, scale * self._divisor
        if factor != 1:
            size = [max(1, round(side * factor)) for side in pixels.shape[1::-1]]
            picture = Image.fromarray(pixels)
            resized = picture.resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2)
            pixels = np.asarray(resized)
        return np.rot90(pixels, self._turns)

    def view(self, scale: complex, shift: complex, size: int) -> np.ndarray:
        """A uint8 square in which place z lies at `scale * z + shift`. Outside it is black."""
        self._decode(abs(scale))
        # Decoded pixel p is at the place turn * (divisor * p + middle) + corner.
        turn, middle = (1, -1j, -1, 1j)[self._turns], (self._divisor - 1) * (0.5 + 0.5j)
        right, bottom = self.width - 1, (self.height - 1) * 1j
        corner = (0, bottom, right + bottom, right)[self._turns]
        shift += scale * (turn * middle + corner)
        return warp(self._pixels, scale * turn * self._divisor, shift, size, antialias=True)

    def _decode(self, scale: float) -> None:
        """To at least `scale` of the full resolution. Only the finest so far is kept."""
        divisor = next((each for each in (8, 4, 2) if each * scale <= 1), 1)
        if 0 < self._divisor <= divisor:
            return
        if isinstance(self._image, np.ndarray):
            self._pixels, self._divisor = self._image, 1
        else:
            self._pixels, self._divisor, self._turns = _decoded(self._image, divisor)


def _decoded(encoded: bytes, divisor: int) -> tuple[np.ndarray, int, int]:
    """The pixels, how many times smaller they are, and the quarter turns that they still need."""
    with opened(encoded) as image:
        # Many phones write MPO: a JPEG that is followed by a depth or gain map.
        scalable = image.format in ("JPEG", "MPO") and image.mode != "CMYK"
        exif, (width, height) = orientation(image), image.size
    # In a narrow picture, several scales round to the same size.
    if scalable and min(width, height) >= 64:
        with suppress(ValueError):  # `decode` forgives the flaw, or names it.
            shape = -(-height // divisor), -(-width // divisor)
            pixels = decode_jpeg(encoded, min_height=shape[0], min_width=shape[1])
            if pixels.shape[:2] == shape:
                shown = pixels[:, ::-1] if exif in _MIRRORED else pixels
                return shown, divisor, _QUARTER_TURNS[exif - 1]
    return decode(encoded), 1, 0
