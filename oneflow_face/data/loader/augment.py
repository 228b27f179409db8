"""Random changes to training images, decided by the seed and each image's position in the run.

Every change has a purpose of its own, so turning one on leaves the others as they were.
"""

import math
import sys
from types import ModuleType

import numpy as np

from oneflow_face.config.settings import AugmentSettings
from oneflow_face.errors import UserError
from oneflow_face.seeds import Purpose, bits, uniform

# The largest change either way, at aug_strength 1.
_SHIFT = 16 / 224  # of the side, as when 224 pixels are cut from 256
_HUE = math.radians(36)
_SATURATION = 0.4
_LIGHTNESS = 50
_ROTATION = math.radians(10)
_SHEAR = 0.1
_ASPECT = 0.25

_LOW_RESOLUTION = (0.2, 0.6)  # of the side
_BLUR_RADIUS = (0.5 / 112, 2.5 / 112)  # of the side
_ERASED_AREA = (0.02, 0.2)
_ERASED_ASPECT = 3

# RGB to luma and two axes of chroma (YIQ), in whose plane hue is the angle.
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_RGB = np.linalg.inv(_YIQ)


class Augmentation:
    """The random changes to a run's images. Any thread may apply them.

    Create this object in the main thread, since importing OpenCV swaps `sys.path`.
    """

    def __init__(self, settings: AugmentSettings, seed: int, *, mirror: bool) -> None:
        self._settings, self._seed, self._mirror = settings, seed, mirror
        zooms = settings.min_random_scale, settings.max_random_scale
        self._warping = settings.aug_level > 0 or zooms != (1, 1)
        if mirror or self._warping or settings.aug_blur or settings.aug_low_resolution:
            self._pixels = _import_pixels()

    def apply(self, images: np.ndarray, positions: np.ndarray) -> None:
        """Change contiguous uint8 `images` (n, side, side, 3) in place."""
        settings, seed, side = self._settings, self._seed, images.shape[1]
        coins = bits(seed, Purpose.MIRROR, positions) & np.uint64(1)
        mirrored = np.flatnonzero(coins * self._mirror)
        if self._warping:
            self._warp_and_recolour(images, positions, mirrored)
        elif self._mirror:
            self._pixels.mirror(images, mirrored)

        for place, (draw,) in _chosen(positions, seed, Purpose.BLUR, settings.aug_blur):
            self._pixels.blur(images[place], side * _between(_BLUR_RADIUS, draw))
        coarse = _chosen(positions, seed, Purpose.LOW_RESOLUTION, settings.aug_low_resolution)
        for place, (draw,) in coarse:
            kept = round(side * _between(_LOW_RESOLUTION, draw))
            self._pixels.lower_resolution(images[place], kept)
        for place, draws in _chosen(positions, seed, Purpose.ERASE, settings.aug_erase, 7):
            _erase(images[place], draws)

    def _warp_and_recolour(
        self, images: np.ndarray, positions: np.ndarray, mirrored: np.ndarray
    ) -> None:
        settings, seed, side = self._settings, self._seed, images.shape[1]
        warps = _warps(positions, settings, seed, side)
        # To warp the mirror image, read column side - 1 - x in place of x.
        warps[mirrored, 0] = (0, 0, side - 1) - warps[mirrored, 0]
        colours = _colours(positions, settings, seed) if settings.aug_level >= 2 else None
        warped = np.empty_like(images[0])
        for place, image in enumerate(images):
            self._pixels.warp(image, warps[place], warped)
            if colours is None:
                image[...] = warped
            else:
                self._pixels.recolour(warped, colours[place], image)


def _import_pixels() -> ModuleType:
    """Import OpenCV on demand, so that other runs do not pay its memory and start-up time."""
    try:
        from oneflow_face.data.loader import augment_pixels
    except ImportError as error:
        raise UserError(
            f"Augmentation needs OpenCV, which {sys.executable} cannot import ({error}). Install "
            "'opencv-python-headless<5' there, or for engine=oneflow run tools/setup_oneflow.sh."
        ) from error
    return augment_pixels


def _warps(positions: np.ndarray, settings: AugmentSettings, seed: int, side: int) -> np.ndarray:
    """Return matrices (n, 2, 3) that map a pixel (x, y, 1) of the output to one of the input."""
    low, high = settings.min_random_scale, settings.max_random_scale
    draws = uniform(seed, Purpose.WARP, positions, 6)
    signed = (2 * draws - 1) * settings.aug_strength
    zoom = low + (high - low) * draws[:, 0]
    # A close crop may lie anywhere in the picture.
    reach = side * np.maximum(_SHIFT, (1 - 1 / zoom) / 2)
    shift = signed[:, 1:3] * reach[:, None] * (settings.aug_level >= 1)
    angle, shear, aspect = signed[:, 3:].T * (settings.aug_level >= 3)

    stretch = (1 + _ASPECT) ** (aspect / 2)
    shape = np.zeros((len(positions), 2, 2))
    shape[:, 0, 0], shape[:, 0, 1], shape[:, 1, 1] = stretch, _SHEAR * shear, 1 / stretch
    linear = _rotations(_ROTATION * angle) @ shape / zoom[:, None, None]
    middle = (side - 1) / 2
    offset = middle + shift - linear.sum(2) * middle
    return np.concatenate([linear, offset[:, :, None]], 2)


def _colours(positions: np.ndarray, settings: AugmentSettings, seed: int) -> np.ndarray:
    """Return matrices (n, 3, 4) that map (red, green, blue, 1) to the new colour."""
    draws = uniform(seed, Purpose.COLOUR, positions, 3)
    hue, saturation, lightness = (2 * draws.T - 1) * settings.aug_strength
    change = np.tile(np.eye(3), (len(positions), 1, 1))
    change[:, 1:, 1:] = _rotations(_HUE * hue) * (1 + _SATURATION * saturation)[:, None, None]
    matrices = np.empty((len(positions), 3, 4))
    matrices[:, :, :3] = _RGB @ change @ _YIQ
    matrices[:, :, 3] = _LIGHTNESS * lightness[:, None]
    return matrices


def _erase(image: np.ndarray, draws: list[float]) -> None:
    side = len(image)
    area, aspect = _between(_ERASED_AREA, draws[0]), _ERASED_ASPECT ** (2 * draws[1] - 1)
    height, width = (round(side * math.sqrt(area * each)) for each in (aspect, 1 / aspect))
    top, left = int(draws[2] * (side - height + 1)), int(draws[3] * (side - width + 1))
    # A whole row of the colour, so that NumPy copies rows and not three bytes at a time.
    row = np.array([[int(256 * draw) for draw in draws[4:]]], np.uint8).repeat(width, 0)
    image[top : top + height, left : left + width] = row


def _chosen(
    positions: np.ndarray, seed: int, purpose: Purpose, share: float, count: int = 1
) -> list[tuple[int, list[float]]]:
    """Choose a random `share` of the images, and return each one's index and `count` draws."""
    if not share:
        return []
    draws = uniform(seed, purpose, positions, 1 + count).tolist()
    return [(place, rest) for place, (coin, *rest) in enumerate(draws) if coin < share]


def _rotations(angles: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)


def _between(bounds: tuple[float, float], draw: float) -> float:
    low, high = bounds
    return low + (high - low) * draw
