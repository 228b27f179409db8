import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from oneflow_face.data.images.decode import ImageError, decode, decode_into, image_shape
from oneflow_face.data.images.normalise import normalise


def picture(height=112, width=112):
    """Smooth, with no symmetry, and different in each channel."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([x * 255 / width, y * 255 / height, 200 - x * 100 / width]).astype(np.uint8)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def decoded(encoded, size=112):
    out = np.full((size, size, 3), 77, np.uint8)
    return out, decode_into(encoded, out)


def gap(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("wrap", [bytes, memoryview])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"hello"}])
def test_a_jpeg_gives_the_pixels_that_pillow_gives(wrap, options):
    encoded = saved(picture(), "JPEG", **options)
    out, resized = decoded(wrap(encoded))
    assert not resized
    assert gap(out, np.asarray(Image.open(io.BytesIO(encoded)))) < 0.1


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "L", "LA", "RGBA", "P")],
        *[("PPM", "L"), ("PPM", "RGB"), ("BMP", "RGB"), ("BMP", "P"), ("WEBP", "RGBA")],
    ],
)
def test_every_format_and_mode_becomes_rgb(kind, mode):
    original = Image.fromarray(picture())
    image = original.quantize() if mode == "P" else original.convert(mode)
    expected = np.asarray(image.convert("RGB") if mode in ("L", "LA") else original)
    assert gap(decoded(saved(image, kind))[0], expected) < 4
    stored = Image.open(io.BytesIO(normalise(saved(image, kind), 112)))
    assert stored.mode == "RGB"
    assert gap(np.asarray(stored), expected) < 4


@pytest.mark.parametrize("size", [16, 24, 32])
def test_decoding_keeps_no_memory_whether_the_jpeg_is_larger_or_smaller(size):
    script = f"""
import sys, numpy, psutil
from oneflow_face.data.images.decode import decode_into
encoded, out = sys.stdin.buffer.read(), numpy.empty(({size}, {size}, 3), "uint8")
for count in (100, 4000):
    before = psutil.Process().memory_info().rss
    for _ in range(count):
        decode_into(encoded, out)
print(psutil.Process().memory_info().rss - before)
"""
    # In a new process, which has no freed memory for a leak to hide in.
    encoded = saved(picture(24, 24), "JPEG")
    assert int(subprocess.check_output([sys.executable, "-c", script], input=encoded)) < 3 << 20


@pytest.mark.parametrize("kind", ["PNG", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    grey = picture()[..., 0]
    encoded = saved(grey.astype(np.uint16) * 257, kind)
    assert np.array_equal(decoded(encoded)[0], np.dstack([grey] * 3))


def deep_picture(suffix, colour, bits):
    pixels = picture(16, 16) if colour else picture(16, 16)[..., 0]
    suffix = ".pgm" if suffix == ".ppm" and not colour else suffix
    encoded = cv2.imencode(suffix, pixels.astype(np.uint16) << (bits - 8))[1].tobytes()
    return encoded, np.atleast_3d(pixels)[..., ::-1]


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_the_depth_of_a_sixteen_bit_file_is_never_guessed(suffix, colour):
    encoded, expected = deep_picture(suffix, colour, 16)
    assert gap(decode(encoded), expected) <= (1 if suffix == ".ppm" else 0)  # Pillow rounds those.
    for bits in (8, 10, 12, 14):
        with pytest.raises(ImageError, match="either very dark or not scaled"):
            decode(deep_picture(suffix, colour, bits)[0])


@pytest.mark.parametrize("brightest", [255, 15])
def test_a_file_that_states_twelve_bits_keeps_its_brightness(brightest):
    grey = np.linspace(0, brightest, 64).astype(np.uint16).reshape(8, 8)
    values = grey << 4
    pgm = b"P5 8 8 4095\n" + values.astype(">u2").tobytes()
    strip = np.packbits((values[..., None] >> np.arange(12)[::-1]).astype(np.uint8) & 1).tobytes()
    tags = {256: 8, 257: 8, 258: 12, 259: 1, 262: 1, 273: 8, 278: 8, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    tiff = struct.pack("<4sI", b"II*\0", 8 + len(strip)) + strip
    tiff += struct.pack("<H", len(tags)) + entries + bytes(4)
    for encoded in (pgm, tiff):
        assert (decode(encoded) == grey[..., None]).all()


def test_transparent_pixels_are_laid_over_black():
    pixels = np.full((112, 112, 4), 200, np.uint8)
    pixels[..., 3] = 255
    pixels[0, :2, 3] = 0, 128
    assert decoded(saved(pixels, "PNG"))[0][0, :3, 0].tolist() == [0, 100, 200]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("width", [112, 80])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(kind, width, orientation, turns):
    exif = Image.Exif()
    exif[274] = orientation
    upright = picture(112, width)
    encoded = saved(np.rot90(upright, turns).copy(), kind, exif=exif)
    expected = decoded(saved(upright, "PNG"))[0]
    assert image_shape(encoded) == (112, width)
    assert gap(decoded(encoded)[0], expected) < 3
    assert gap(decode(normalise(encoded, 112)), expected) < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_jpeg_is_as_pillow_shows_it_and_is_refused_if_cut_short(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    encoded = saved(picture(112, 80), "JPEG", quality=95, exif=exif)
    assert gap(decode(encoded), ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))) < 0.1
    with pytest.raises(ImageError, match="cut short"):
        decode(encoded[: len(encoded) // 2] + b"\xff\xd9")


def test_a_narrow_crop_is_padded_so_that_its_pixels_stay_as_they_are():
    encoded = saved(picture(112, 96), "JPEG")
    out, resized = decoded(encoded)
    assert resized
    assert np.array_equal(out[:, 8:104], decode(encoded))
    assert not out[:, :8].any()
    assert not out[:, 104:].any()


@pytest.mark.parametrize(("side", "size"), [(250, 112), (112, 224), (20, 112)])
def test_a_square_of_another_size_is_scaled(side, size):
    out, resized = decoded(saved(picture(side, side), "JPEG", quality=95), size)
    assert resized
    assert gap(out, picture(size, size)) < 5


def test_an_image_with_the_right_number_of_pixels_but_another_shape_is_resized():
    out, resized = decoded(saved(picture(56, 224), "JPEG"))
    assert resized
    assert not out[:42].any()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_image_that_is_already_right_is_not_encoded_again(kind):
    encoded = saved(picture(), kind)
    assert normalise(encoded, 112) is encoded
    assert image_shape(normalise(encoded, 64)) == (64, 64)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "PPM", "BMP", "WEBP"])
@pytest.mark.parametrize("side", [112, 150])
def test_half_an_image_is_an_error(kind, side):
    encoded = saved(picture(side, side), kind)
    with pytest.raises(ImageError):
        decoded(encoded[: len(encoded) // 2])
    with pytest.raises(ImageError):
        normalise(encoded[: len(encoded) // 2], 112)


@pytest.mark.parametrize("options", [{}, {"exif": b"Exif\0\0" + Image.Exif().tobytes()[6:]}])
def test_half_a_jpeg_with_its_end_marker_put_back_is_an_error(options):
    encoded = saved(picture(), "JPEG", quality=95, **options)
    with pytest.raises(ImageError, match="cut short"):
        decoded(encoded[: len(encoded) // 2] + b"\xff\xd9")


def test_stray_bytes_before_the_end_marker_are_forgiven():
    encoded = saved(picture(), "JPEG")
    assert gap(decoded(encoded[:-2] + b"\1" * 40 + encoded[-2:])[0], decode(encoded)) < 0.1


@pytest.mark.parametrize(("encoded", "reason"), [(b"", "empty"), (b"some text", "not a JPEG")])
def test_what_is_no_image_says_so(encoded, reason):
    with pytest.raises(ImageError, match=reason):
        decoded(encoded)


@pytest.mark.parametrize("side", [9000, 60000])
def test_an_oversized_image_is_refused_from_its_header(side):
    png = bytearray(saved(picture(), "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(saved(picture(), "JPEG"))
    frame = jpeg.index(b"\xff\xc0")
    jpeg[frame + 5 : frame + 9] = struct.pack(">HH", side, side)
    for encoded in (png, jpeg):
        with pytest.raises(ImageError, match="80,000,000 pixels"):
            decoded(bytes(encoded))


@given(
    st.sampled_from(["JPEG", "PNG", "PPM", "BMP", "WEBP"]),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_damage_gives_pixels_or_an_image_error(kind, changes):
    encoded = bytearray(saved(picture(16, 16), kind))
    for position, value in changes:
        encoded[position % len(encoded)] = value
    try:
        assert image_shape(normalise(bytes(encoded), 16)) == (16, 16)
    except ImageError:
        return


def png_with_a_transparent_value(samples, bits, transparent):
    """Written by the PNG specification, as Pillow saves only some of these depths."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    digits = (samples.reshape(len(samples), -1, 1) >> np.arange(bits)[::-1]) & 1
    rows = b"".join(b"\0" + np.packbits(row.astype(np.uint8)).tobytes() for row in digits)
    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], bits, 2 * (samples.ndim == 3), 0, 0, 0)
    chunks = [
        chunk(b"IHDR", header),
        chunk(b"tRNS", np.array(transparent, ">u2").tobytes()),
        chunk(b"IDAT", zlib.compress(rows)),
        chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("bits", "channels"), [(1, ()), (2, ()), (4, ()), (8, ()), (16, ()), (8, (3,)), (16, (3,))]
)
@pytest.mark.parametrize("share", [0.003, 0.4, 1])
def test_exactly_the_transparent_value_turns_black(bits, channels, share):
    largest = 2**bits - 1
    value = round(share * largest)
    samples = np.random.default_rng(0).integers(0, largest + 1, (8, 8, *channels))
    samples[0], samples[1] = value, value ^ 1
    samples[2] = (value << 8) & largest if bits == 16 else largest
    encoded = png_with_a_transparent_value(samples, bits, np.full(channels, value))
    samples = np.atleast_3d(samples)
    shown = samples >> 8 if bits == 16 else samples * (255 // largest)
    expected = np.where((samples == value).all(axis=2, keepdims=True), 0, shown)
    assert (decode(encoded) == expected).all()
