"""Telling whole photos from cropped faces, since a photo that is shrunk whole is of no use."""

from collections.abc import Iterable
from contextlib import suppress
from statistics import median_low

import numpy as np

from oneflow_face.data.datasets.images import Images, sample_rows
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, UndecidedError
from oneflow_face.data.images.decode import image_shape
from oneflow_face.data.images.file import ImageError

_SAMPLED_IMAGES = 64
_TEMPLATE_SIDE = 112
_CAMERA_SIDE = 1000

Size = tuple[int, int]
"""Width and height."""


def check_cropped(images: Images, size: int, options: SourceOptions = DEFAULT_OPTIONS) -> None:
    """Refuse to shrink whole photos to `size`. Call this unless a detector finds the faces."""
    if options.whole_images or images.meant_whole:
        return
    where = getattr(images, "path", "this call")
    rows = sample_rows(len(images), _SAMPLED_IMAGES)
    if images.landmarks is not None:
        unaligned = np.flatnonzero(np.isnan(images.landmarks[:, 0, 0]))
        rows = unaligned[sample_rows(len(unaligned), _SAMPLED_IMAGES)].tolist()
    sizes = _sizes(images, rows)
    if images.landmarks is not None or images.has_boxes:
        # This source is known to need aligning, so only what is as small as a crop passes.
        if uncropped := [row for row in sizes if max(sizes[row]) > max(size, _TEMPLATE_SIDE)]:
            raise UndecidedError(
                f"Some images in {where} have no landmarks and are larger than an aligned face, "
                f"such as {images.locate(uncropped[0])}. Give their landmarks, add --detector to "
                "find them, or add --whole-images to shrink those images whole."
            )
        return
    large = [each for each in sizes.values() if max(each) > 2 * size]
    if 2 * len(large) > len(sizes) and _shaped_like_photos(large):
        examples = [f"{width}x{height}" for width, height in dict.fromkeys(large)][:2]
        raise UndecidedError(
            f"The images in {where} look like whole photos: most are over twice {size}x{size}, "
            f"such as {' and '.join(examples)}, so a face would shrink to a few pixels. Add "
            "--detector or --landmarks to align the faces, or --whole-images to shrink them whole."
        )


def _sizes(images: Images, rows: Iterable[int]) -> dict[int, Size]:
    sizes = {}
    for row in rows:
        with suppress(ImageError):  # Whoever reads the images reports the broken ones.
            photo = images.photo(row)
            shape = photo.shape if isinstance(photo, np.ndarray) else image_shape(photo)
            sizes[row] = shape[1], shape[0]
    return sizes


def _shaped_like_photos(sizes: list[Size]) -> bool:
    """Tell photos, whose shapes vary or are a camera's, from large crops such as FFHQ's."""
    usual = median_low(width / height for width, height in sizes)
    odd = sum(abs(width / height / usual - 1) > 0.05 for width, height in sizes)
    oblong = max(usual, 1 / usual) > 1.3
    return 10 * odd > len(sizes) or (oblong and median_low(map(max, sizes)) >= _CAMERA_SIDE)
