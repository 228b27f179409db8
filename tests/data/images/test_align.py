import numpy as np
import pytest
from scipy import ndimage

from oneflow_face.data.images.align import TEMPLATE, align
from oneflow_face.data.images.decode import ImageError, decode
from oneflow_face.data.images.normalise import encode, normalise


def reference(image, landmarks, size):
    """x' = ax - by + c and y' = bx + ay + d by least squares, then SciPy's bilinear sampling."""
    rows = [row for x, y in landmarks for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, c, d = np.linalg.lstsq(np.array(rows), (TEMPLATE * size / 112).ravel(), rcond=None)[0]
    y, x = np.mgrid[:size, :size]
    back = np.linalg.inv([[a, -b, c], [b, a, d], [0, 0, 1]])
    source_x, source_y, _ = np.tensordot(back, np.stack([x, y, np.ones_like(x)]), 1)
    return np.dstack(
        [
            ndimage.map_coordinates(plane, [source_y, source_x], order=1, mode="grid-constant")
            for plane in image.astype(float).transpose(2, 0, 1)
        ]
    )


@pytest.mark.parametrize(
    ("angle", "scale", "size"), [(0.4, 1.7, 112), (-2, 0.6, 112), (0.1, 1, 64)]
)
def test_the_warp_is_within_a_grey_level_of_a_plain_reference(angle, scale, size):
    random = np.random.default_rng(0)
    image = random.integers(0, 256, (150, 130, 3), np.uint8)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    landmarks = (TEMPLATE - 56) @ turn * scale + (60, 70) + random.normal(0, 2, (5, 2))
    assert np.abs(align(image, landmarks, size) - reference(image, landmarks, size)).max() <= 1.001


def test_landmarks_end_up_on_the_template():
    image = np.zeros((300, 300, 3), np.uint8)
    landmarks = TEMPLATE * 2 + (30, 10)
    for x, y in landmarks.round().astype(int):
        image[y - 4 : y + 5, x - 4 : x + 5] = 255
    aligned = decode(normalise(encode(image), 112, landmarks))[..., 0]
    dots, count = ndimage.label(aligned > 100)
    found = sorted((x, y) for y, x in ndimage.center_of_mass(aligned, dots, range(1, count + 1)))
    assert np.abs(np.array(found) - sorted(TEMPLATE.tolist())).max() < 0.6


@pytest.mark.parametrize("landmarks", [np.ones((5, 2)), np.full((5, 2), np.nan), TEMPLATE[:4]])
def test_useless_landmarks_are_refused(landmarks):
    with pytest.raises(ImageError, match="landmarks"):
        align(np.zeros((9, 9, 3), np.uint8), landmarks)
