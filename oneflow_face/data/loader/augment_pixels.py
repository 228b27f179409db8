"""The pixel work of augmentation, on square uint8 RGB images. Every call frees the GIL.

OpenCV 4's releases agree to the bit, so both engines' environments make the same batches.
OpenCV 5 rounds a warp differently.
"""

import math

import cv2
import numpy as np

# The loader's threads fill the cores already.
cv2.setNumThreads(0)


def mirror(images: np.ndarray, chosen: np.ndarray) -> None:
    for place in chosen.tolist():
        cv2.flip(images[place], 1, images[place])


def warp(image: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """`matrix` (2, 3) maps a pixel's index in `out` to one in `image`, whose edges repeat."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(image, matrix, out.shape[:2], out, flags, cv2.BORDER_REPLICATE)


def recolour(image: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """`matrix` (3, 4) maps (red, green, blue, 1) to the new colour."""
    cv2.transform(image, matrix, out)


def blur(image: np.ndarray, radius: float) -> None:
    """Apply a box filter of side 2 * radius + 1, whose outermost pixels count in part."""
    reach = math.ceil(radius)
    box = [min(radius + 1 - abs(at), 1) / (2 * radius + 1) for at in range(-reach, reach + 1)]
    kernel = np.array(box, np.float32)
    image[...] = cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)


def lower_resolution(image: np.ndarray, side: int) -> None:
    """Keep only the detail of an image of `side` pixels."""
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
    cv2.resize(small, image.shape[:2], image, interpolation=cv2.INTER_LINEAR)
