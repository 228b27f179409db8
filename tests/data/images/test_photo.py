import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from oneflow_face.data.images.align import TEMPLATE, align, warp
from oneflow_face.data.images.file import ImageError
from oneflow_face.data.images.photo import Photo


def saved(picture, format="JPEG", orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    picture.save(file, format, exif=exif, quality=98, subsampling=0)
    return file.getvalue()


@pytest.fixture(scope="module")
def blotches():
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((480, 328), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_view_at_any_scale_shows_the_upright_picture(blotches, format, orientation):
    encoded = saved(blotches, format, orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    photo = Photo(encoded)
    assert (photo.width, photo.height) == upright.size
    for zoom in (0.12, 0.2, 0.5, 1.5):
        scale = zoom * np.exp(0.5j)
        shift = 10 + 10j - scale * (170 + 160j)
        plain = warp(np.asarray(upright), scale, shift, 20).astype(int)
        assert np.abs(photo.view(scale, shift, 20) - plain).mean() < 3
    small = upright.reduce(4)
    assert np.abs(Photo(encoded).scaled(0.25) - np.asarray(small, int)).mean() < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("shrink", [3.1, 7.3])
def test_fine_stripes_turn_grey_when_shrunk(format, shrink):
    stripes = np.zeros((600, 600, 3), np.uint8)
    stripes[:, ::2] = 255
    scale = np.exp(0.1j) / shrink
    shift = 16 + 16j - scale * (300 + 300j)
    assert warp(stripes, scale, shift, 32).std() > 50
    assert Photo(saved(Image.fromarray(stripes), format)).view(scale, shift, 32).std() < 3
    landmarks = (TEMPLATE - 56) * shrink * 32 / 112 + 300
    assert align(stripes, landmarks, 32, antialias=True).std() < 3


def test_a_view_beside_the_photo_is_black_and_a_cut_file_is_named(blotches):
    assert not Photo(saved(blotches)).view(1, 1000, 16).any()
    with pytest.raises(ImageError, match="cut short"):
        Photo(saved(blotches)[:9000]).scaled(0.125)
