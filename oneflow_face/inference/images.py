"""The images that a Python caller hands over: paths, files' bytes or pixels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.decode import decode_into, fit, pixels_of
from oneflow_face.data.images.file import ImageError, read_image_file

AnyImage = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


class GivenImages(Images):
    """Images that need not have a file, and so have `photo` and `load` but no `image`."""

    def __init__(self, images: Sequence[AnyImage] | np.ndarray) -> None:
        self._images, self.labels = images, np.zeros(len(images), np.int32)

    def locate(self, row: int) -> str:
        image = self._images[row]
        return str(image) if isinstance(image, str | os.PathLike) else f"image {row}"

    def photo(self, row: int) -> bytes | np.ndarray:
        image = self._images[row]
        if isinstance(image, str | os.PathLike):
            return read_image_file(Path(image).expanduser())
        if isinstance(image, bytes):
            return image
        pixels = pixels_of(image) if isinstance(image, Image.Image) else np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise ImageError(
                f"it is {pixels.dtype} {pixels.shape}, not uint8 RGB (height, width, 3)"
            )
        return pixels

    def load(self, row: int, out: np.ndarray) -> bool:
        if isinstance(photo := self.photo(row), bytes):
            return decode_into(photo, out)
        out[...] = fit(photo, len(out))
        return photo.shape != out.shape
