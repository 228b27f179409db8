import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.datasets.images import EncodedImages
from oneflow_face.data.images.normalise import encode
from oneflow_face.errors import UserError
from oneflow_face.prepare.inspect.sheet import write_sheet


def test_a_sheet_shows_each_image_and_marks_the_unreadable(tmp_path):
    grey = [encode(np.full((50, 50, 3), level, np.uint8)) for level in (40, 120)]
    images = EncodedImages(tmp_path, [*grey, b"broken"])
    write_sheet(tmp_path / "sheet.PNG", images, range(3), ["a", "Zoë 李", "two\nlines"])
    sheet = Image.open(tmp_path / "sheet.PNG")
    shown = [sheet.getpixel(point) for point in [(60, 60), (180, 60), (60, 200)]]
    assert shown == [(40, 40, 40), (120, 120, 120), (178, 34, 34)]


def test_a_sheet_needs_a_picture_suffix(tmp_path):
    with pytest.raises(UserError, match=r"\.png"):
        write_sheet(tmp_path / "sheet.txt", EncodedImages(tmp_path, []), [], [])
