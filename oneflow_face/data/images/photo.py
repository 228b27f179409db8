"""A photo of any size, decoded only as finely as the views that are taken of it."""

from contextlib import suppress

import numpy as np
from PIL import Image
from simplejpeg import decode_jpeg

from oneflow_face.data.images.align import warp
from oneflow_face.data.images.decode import (
    MIRRORED,
    QUARTER_TURNS,
    decode,
    image_shape,
    opened,
    orientation,
)


class Photo:
    """A photo in which a position is x + iy, in the pixels of the whole, upright picture.

    A JPEG's pixels stay as they are stored, since turning all of them costs more than decoding.
    """

    def __init__(self, image: bytes | np.ndarray) -> None:
        """`image` is a file, of which only the header is read now, or uint8 RGB."""
        self._image, self._pixels, self._turns = image, np.empty((0, 0, 3), np.uint8), 0
        self.divisor = 0
        """The side of the square that a decoded pixel stands for."""
        self._orientation: int | None = None
        """This is set only for a JPEG, which can be decoded at a smaller scale."""
        if isinstance(image, np.ndarray):
            self.height, self.width = image.shape[:2]
            return
        with opened(image) as header:
            # Many phones write MPO: a JPEG that is followed by a depth or gain map.
            if header.format in ("JPEG", "MPO") and header.mode != "CMYK":
                self._orientation = orientation(header)
                self.width, self.height = header.size[:: -1 if self._orientation >= 5 else 1]
            else:
                self.height, self.width = image_shape(image)

    def scaled(self, scale: float) -> np.ndarray:
        """Return the whole picture at `scale`, as uint8 RGB."""
        self.decode_at(scale)
        pixels, factor = self._pixels, scale * self.divisor
        if factor != 1:
            size = [max(1, round(side * factor)) for side in pixels.shape[1::-1]]
            picture = Image.fromarray(pixels)
            resized = picture.resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2)
            pixels = np.asarray(resized)
        return np.rot90(pixels, self._turns)

    def view(self, scale: complex, shift: complex, size: int) -> np.ndarray:
        """Return a uint8 square in which z lies at `scale * z + shift`, with a black border."""
        self.decode_at(abs(scale))
        # Decoded pixel p is at the place turn * (divisor * p + middle) + corner.
        turn, corner = _turning(self._turns, self.width, self.height)
        middle = (self.divisor - 1) * (0.5 + 0.5j)
        shift += scale * (turn * middle + corner)
        return warp(self._pixels, scale * turn * self.divisor, shift, size, antialias=True)

    def decode_at(self, scale: float) -> None:
        """Decode at least `scale` of the full resolution, and keep the finest result so far."""
        divisor = next((each for each in (8, 4, 2) if each * scale <= 1), 1)
        if 0 < self.divisor <= divisor:
            return
        image = self._image
        if self._orientation and not isinstance(image, np.ndarray):
            stored = (self.height, self.width)[:: -1 if self._orientation >= 5 else 1]
            shape = tuple(-(-side // divisor) for side in stored)
            with suppress(ValueError):  # `decode` forgives the flaw, or names it.
                pixels = decode_jpeg(image, min_height=shape[0], min_width=shape[1])
                # A picture of a few pixels may come at another scale.
                if pixels.shape[:2] == shape:
                    self._pixels = pixels[:, ::-1] if self._orientation in MIRRORED else pixels
                    self.divisor, self._turns = divisor, QUARTER_TURNS[self._orientation - 1]
                    return
        self._pixels = image if isinstance(image, np.ndarray) else decode(image)
        self.divisor, self._turns = 1, 0


class TurnedPhoto:
    """A photo after some anticlockwise quarter turns. Its point z is at `rotation * z + corner`."""

    def __init__(self, photo: Photo, turns: int) -> None:
        self._photo, self.turns = photo, turns
        self.width, self.height = (photo.width, photo.height)[:: -1 if turns % 2 else 1]
        self.rotation, self.corner = _turning(turns, self.width, self.height)

    def scaled(self, scale: float) -> np.ndarray:
        return np.rot90(self._photo.scaled(scale), self.turns)

    def view(self, scale: complex, shift: complex, size: int) -> np.ndarray:
        return self._photo.view(scale * self.rotation, scale * self.corner + shift, size)


def _turning(turns: int, width: int, height: int) -> tuple[complex, complex]:
    """Return the rotation and the shift of quarter turns that end in a picture of this size."""
    right, bottom = width - 1, (height - 1) * 1j
    return (1, -1j, -1, 1j)[turns], (0, bottom, right + bottom, right)[turns]
