import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import ndimage

from oneflow_face.config.settings import AugmentSettings, Settings
from oneflow_face.data.loader import augment_pixels
from oneflow_face.data.loader.augment import Augmentation
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.training_data import SyntheticImages
from oneflow_face.distributed.shard import shard_of
from oneflow_face.errors import UserError

EVERYTHING = {
    "aug_level": 3,
    "min_random_scale": 0.8,
    "max_random_scale": 1.3,
    "aug_low_resolution": 0.5,
    "aug_blur": 0.5,
    "aug_erase": 0.5,
}
NOISE = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)


def augmented(image, count=64, seed=0, mirror=False, **fields):
    images = np.tile(image, (count, 1, 1, 1))
    Augmentation(AugmentSettings(**fields), seed, mirror=mirror).apply(images, np.arange(count))
    return images


def stream(ranks, steps, position=0, **fields):
    """The images of some steps, in the order of their positions."""
    settings = Settings(device_num_per_node=ranks, image_size=16, **EVERYTHING | fields)
    training_data, shares = SyntheticImages(20, 9, 16, 0), []
    for rank in range(ranks):
        shard = shard_of(9, rank, ranks)
        with closing(Loader(settings, training_data, shard, rank, position=position)) as loader:
            shares.append([next(loader).images for _ in range(steps)])
    return np.stack(shares, 1).reshape(-1, 16, 16, 3)


def geometry(**fields):
    """Each image's map from output to input, read off the spots in its three colours."""
    spots = np.array([(24, 24), (87, 24), (24, 87)])
    y, x = np.indices((112, 112))
    image = np.stack([np.hypot(x - a, y - b) < 5 for a, b in spots], 2).astype(np.uint8) * 255
    planes = augmented(image, **fields).transpose(0, 3, 1, 2).astype(float)
    # A change of colour leaves each spot the brightest thing in its own plane.
    planes *= planes > 0.8 * planes.max((2, 3), keepdims=True)
    found = np.stack([(planes * at).sum((2, 3)) / planes.sum((2, 3)) for at in (x, y)], 2)
    points = np.concatenate([found - 55.5, np.ones((len(found), 3, 1))], 2)
    maps = np.linalg.inv(points) @ (spots - 55.5)
    return maps[:, :2].transpose(0, 2, 1), maps[:, 2]


def test_an_image_depends_only_on_the_seed_and_its_position():
    whole = stream(1, 4, batch_size=12)
    assert np.array_equal(whole, stream(3, 8, batch_size=2))
    assert np.array_equal(whole, stream(2, 4, batch_size=2, gradient_acc=3, decode_threads=3))
    assert np.array_equal(whole[24:], stream(2, 2, position=24, batch_size=6))
    assert len(np.unique(whole, axis=0)) == len(whole)


def test_another_seed_gives_other_changes():
    first, second = (augmented(NOISE, 8, seed=seed, **EVERYTHING) for seed in (0, 1))
    assert (first != second).any((1, 2, 3)).all()


def test_level_0_only_mirrors():
    assert (augmented(NOISE) == NOISE).all()
    images = augmented(NOISE, mirror=True)
    flipped = (images == NOISE[:, ::-1]).all((1, 2, 3))
    assert 20 < flipped.sum() < 44
    assert (images[~flipped] == NOISE).all()


@pytest.mark.parametrize(("strength", "pixels"), [(0.5, 4), (1, 8)])
def test_level_1_shifts(strength, pixels):
    linear, shift = geometry(aug_level=1, aug_strength=strength)
    assert np.allclose(linear, np.eye(2), atol=0.01)
    assert np.allclose([shift.min(0), shift.max(0)], [[-pixels], [pixels]], atol=0.2 * pixels)


@pytest.mark.parametrize("level", [0, 1])
def test_the_range_of_zooms_holds_at_any_level(level):
    linear, _ = geometry(aug_level=level, min_random_scale=0.8, max_random_scale=1.2)
    zoom = np.linalg.det(linear) ** -0.5
    assert (zoom.min(), zoom.max()) == pytest.approx((0.8, 1.2), abs=0.04)


def test_level_2_changes_hue_saturation_and_lightness():
    skin = np.full((16, 16, 3), (160, 120, 100), np.uint8)
    images = augmented(skin, 200, aug_level=2, aug_strength=1)
    assert (images == images[:, :1, :1]).all()
    to_yiq = np.array([[0.299, 0.596 + 0.211j], [0.587, -0.274 - 0.523j], [0.114, -0.322 + 0.312j]])
    before, after = skin[0, 0] @ to_yiq, images[:, 0, 0] @ to_yiq
    chroma = after[:, 1] / before[1]
    changes = (after[:, 0] - before[0]).real, np.angle(chroma, deg=True), abs(chroma) - 1
    for change, most in zip(changes, (50, 36, 0.4), strict=True):
        assert (change.min(), change.max()) == pytest.approx((-most, most), rel=0.1)


def test_level_3_rotates_shears_and_stretches():
    assert np.allclose(geometry(aug_level=2)[0], np.eye(2), atol=0.02)
    linear, _ = geometry(aug_level=3, count=128)
    angle = np.degrees(np.arctan2(linear[:, 1, 0], linear[:, 0, 0]))
    width = np.linalg.norm(linear[:, :, 0], axis=1)
    shear = (linear[:, :, 0] * linear[:, :, 1]).sum(1) / width
    assert abs(angle).max() == pytest.approx(5, rel=0.15)
    assert abs(shear).max() == pytest.approx(0.05, rel=0.25)
    assert (width**2).max() == pytest.approx(1.25**0.5, abs=0.02)
    assert np.allclose(np.linalg.det(linear), 1, atol=0.03)


@pytest.mark.parametrize("rows", [[[0.9, 0.2, -9], [-0.1, 1.1, 6]], [[3, 0, -99], [0, 3, -130]]])
def test_a_warp_is_near_scipys_with_repeated_edges(rows):
    matrix, y, x = np.array(rows, float), *np.indices((112, 112))
    image = np.stack([2 * x, 2 * y, x + y], 2).astype(np.uint8)
    across, down = np.tensordot(matrix, [x, y, np.ones_like(x)], 1)
    planes = image.transpose(2, 0, 1).astype(float)
    expected = [ndimage.map_coordinates(p, [down, across], order=1, mode="nearest") for p in planes]
    augment_pixels.warp(image, matrix, warped := np.empty_like(image))
    assert abs(warped - np.stack(expected, 2)).max() < 0.6


def test_a_zoom_is_about_the_middle():
    zoomed = augmented(NOISE, 1, min_random_scale=2, max_random_scale=2)[0]
    expected = Image.fromarray(NOISE).resize(
        (112, 112), Image.Resampling.BILINEAR, (28, 28, 84, 84)
    )
    assert abs(zoomed - np.asarray(expected, float)).max() <= 1


def test_the_same_images_are_mirrored_at_any_level_and_before_the_warp():
    flipped = (augmented(NOISE, mirror=True) != NOISE).any((1, 2, 3))
    smooth = ndimage.uniform_filter(NOISE, (5, 5, 1))
    expected = augmented(smooth, aug_level=3)
    expected[flipped] = augmented(smooth[:, ::-1], aug_level=3)[flipped]
    error = augmented(smooth, aug_level=3, mirror=True) - expected.astype(float)
    assert abs(error).max() <= 2
    assert abs(error).mean() < 0.1


def test_a_change_of_colour_is_near_float64s_and_clips():
    matrix = np.array([[1.3, -0.4, 0.1, 40], [0.2, 0.9, -0.1, -50], [-0.5, 0.6, 0.9, 7.5]])
    augment_pixels.recolour(NOISE, matrix, changed := np.empty_like(NOISE))
    assert abs(changed - (NOISE @ matrix[:, :3].T + matrix[:, 3]).clip(0, 255)).max() < 1


@pytest.mark.parametrize("radius", [0.07, 0.5, 1, 2.3, 6.6])
def test_a_blur_is_near_pillows(radius):
    expected = Image.fromarray(NOISE).filter(ImageFilter.BoxBlur(radius))
    augment_pixels.blur(blurred := NOISE.copy(), radius)
    assert abs(blurred - np.asarray(expected, float)).max() <= 1


@pytest.mark.parametrize("side", [23, 56, 67])
def test_a_low_resolution_is_the_mean_by_area_enlarged(side):
    shares = np.eye(112).repeat(side, 0).reshape(side, 112, 112).mean(1)
    small = np.einsum("ay,bx,yxc->abc", shares, shares, NOISE, optimize=True)
    expected = ndimage.zoom(
        small, (112 / side,) * 2 + (1,), order=1, mode="nearest", grid_mode=True
    )
    augment_pixels.lower_resolution(coarse := NOISE.copy(), side)
    assert abs(coarse - expected).max() < 1.5


@pytest.mark.parametrize("key", ["aug_low_resolution", "aug_blur"])
def test_a_share_of_the_images_loses_detail(key):
    images = augmented(NOISE, 120, **{key: 0.25})
    changed = images[(images != NOISE).any((1, 2, 3))]
    assert 18 < len(changed) < 42
    assert (changed.std((1, 2, 3)) < 0.7 * NOISE.std()).all()
    assert np.allclose(changed.mean((1, 2, 3)), NOISE.mean(), atol=2)


def test_erasing_fills_one_rectangle_and_leaves_the_other_changes_alone():
    plain = augmented(NOISE, aug_level=3)
    for image, before in zip(augmented(NOISE, aug_level=3, aug_erase=1), plain, strict=True):
        rows, columns = np.nonzero((image != before).any(2))
        box = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        assert (box == box[0, 0]).all()
        assert 0.018 < box.size / image.size < 0.21


@pytest.mark.parametrize("side", [16, 75, 299])
def test_the_widest_ranges_bring_in_no_black_border(side):
    widest = {"aug_strength": 2, "min_random_scale": 0.25, "max_random_scale": 4, "aug_erase": 0}
    images = augmented(np.full((side, side, 3), 128, np.uint8), 24, **EVERYTHING | widest)
    assert (images == images[:, :1, :1]).all()


def in_new_process(python, mirror=True, **fields):
    """A digest of some augmented images, and whether OpenCV was imported for them."""
    script = f"""
import hashlib, random, sys, numpy
from oneflow_face.config.settings import AugmentSettings
from oneflow_face.data.loader.loader import Augmentation
noise = bytearray(random.Random(0).randbytes(64 * 112 * 112 * 3))
images = numpy.frombuffer(noise, "uint8").reshape(64, 112, 112, 3)
Augmentation(AugmentSettings(**{fields}), 0, mirror={mirror}).apply(images, numpy.arange(64))
print(hashlib.sha256(images).hexdigest(), "cv2" in sys.modules)
"""
    return subprocess.check_output([python, "-c", script], text=True).split()


def test_both_engines_environments_make_the_same_pixels(oneflow_python):
    ours = in_new_process(sys.executable, **EVERYTHING)
    assert ours == in_new_process(oneflow_python, **EVERYTHING)
    assert ours[1] == "True"


def test_erasing_does_not_import_opencv():
    assert in_new_process(sys.executable, mirror=False, aug_erase=0.5)[1] == "False"


def test_a_missing_opencv_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "oneflow_face.data.loader.augment_pixels")
    monkeypatch.delattr("oneflow_face.data.loader.augment_pixels")
    with pytest.raises(UserError, match=r"opencv-python-headless.*setup_oneflow"):
        Augmentation(AugmentSettings(aug_blur=0.1), 0, mirror=True)
