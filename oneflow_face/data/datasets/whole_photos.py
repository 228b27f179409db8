"""Telling whole photos from cropped faces, since a photo that is shrunk whole is of no use."""

from collections import Counter
from contextlib import suppress

import numpy as np

from oneflow_face.data.datasets.images import Images, sample_rows
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, UndecidedError
from oneflow_face.data.images.decode import image_shape
from oneflow_face.data.images.file import ImageError

_SAMPLED_IMAGES = 64


def check_cropped(images: Images, size: int, options: SourceOptions = DEFAULT_OPTIONS) -> None:
    """Refuse to shrink whole photos to `size`. Call this unless a detector finds the faces.

    Photos are mostly over twice that size, and have more than one shape or a camera's. Large
    crops, such as FFHQ's, are square or have one shape that is nearly so.
    """
    if options.whole_images or images.meant_whole:
        return
    examined, large = 0, Counter[tuple[int, int]]()
    for row in sample_rows(len(images), _SAMPLED_IMAGES):
        with suppress(ImageError):  # Whoever reads the images reports the broken ones.
            if images.landmarks_of(row) is None:
                photo = images.photo(row)
                shape = photo.shape if isinstance(photo, np.ndarray) else image_shape(photo)
                if max(shape[:2]) > 2 * size:
                    large[shape[1], shape[0]] += 1
            examined += 1
    if 2 * large.total() <= examined or not _shaped_like_photos(list(large)):
        return
    examples = " and ".join(f"{width}x{height}" for (width, height), _ in large.most_common(2))
    raise UndecidedError(
        f"The images in {getattr(images, 'path', 'this call')} look like whole photos: most are "
        f"over twice {size}x{size}, such as {examples}, so a face would shrink to a few pixels. "
        "Add --detector or --landmarks to align the faces, or --whole-images to shrink them whole."
    )


def _shaped_like_photos(sizes: list[tuple[int, int]]) -> bool:
    ratios = [width / height for width, height in sizes]
    from_a_camera = all(max(each) >= 1000 and max(each) >= 1.3 * min(each) for each in sizes)
    return max(ratios) > 1.05 * min(ratios) or from_a_camera
