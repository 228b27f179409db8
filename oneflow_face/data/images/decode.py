"""Decoding image files by one rule: upright, 8-bit RGB, fitted into a black square."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.PpmImagePlugin import PpmImageFile
from simplejpeg import decode_jpeg, decode_jpeg_header

from oneflow_face.data.images.file import ImageError as ImageError

MAX_PIXELS = 80_000_000
COMMON_FORMATS = ("JPEG", "MPO", "PNG", "PPM", "BMP", "WEBP")

QUARTER_TURNS = (0, 0, 2, 2, 1, 3, 3, 1)
"""The anticlockwise turns for the EXIF orientations 1 to 8. Those in `MIRRORED` mirror first."""
MIRRORED = (2, 4, 5, 7)

_LEAST_HIGH_BYTE = 64
"""The values of a 16-bit image fit into 14 bits if all of their high bytes are below this."""
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    IndexError,
    TypeError,
    struct.error,
    RuntimeError,
    OverflowError,
)
_JFIF = b"\xff\xd8\xff\xe0\x00\x10"
# What libjpeg writes: JFIF, one or two tables, and a baseline frame's height and width.
_USUAL_HEADER = re.compile(
    rb"\xff\xd8\xff\xe0\x00\x10.{14}(?:\xff\xdb\x00\x43.{65}){1,2}\xff\xc0...(....)", re.DOTALL
)

# Pillow's limit lies above MAX_PIXELS, so its warning would only precede our error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Damaged EXIF data only means that the image counts as upright.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")

Encoded = bytes | memoryview


def decode_into(encoded: Encoded, out: np.ndarray) -> bool:
    """Fill the uint8 square `out` (size, size, 3), and say whether the image had to be resized."""
    try:
        # The header first: simplejpeg 1.9 leaks 4 KB whenever it finds a buffer too small.
        if _plain_jpeg_shape(encoded) == out.shape[:2]:
            decode_jpeg(encoded, buffer=out)
            return False
    except ValueError:
        pass  # Damaged: the general path tells how.
    pixels = decode(encoded)
    out[...] = fit(pixels, len(out))
    return pixels.shape != out.shape


def is_plain_jpeg(encoded: bytes, size: int) -> bool:
    """Quickly recognise the usual sound colour JPEG of this size, which has no EXIF or XMP."""
    usual = _USUAL_HEADER.match(encoded)
    if not usual or struct.unpack_from(">HHB", encoded, usual.start(1)) != (size, size, 3):
        return False
    if b"\xff\xe1" in encoded:
        return False
    try:
        # Even the smallest grey picture takes every coefficient from the file.
        decode_jpeg(encoded, "GRAY", min_height=1, min_width=1)
    except ValueError:
        return False
    return True


def decode(encoded: Encoded) -> np.ndarray:
    """Return the upright image at its own size, as uint8 RGB (height, width, 3)."""
    with opened(encoded) as image:
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            try:
                return _turned_upright(decode_jpeg(encoded), orientation(image))
            except ValueError as error:
                # Pillow forgives harmless flaws, but it would also paint missing rows grey.
                if "premature end" in str(error).lower():
                    raise ImageError("the JPEG is cut short") from error
        bits = _bits(image, encoded)
        if bits == 16 and image.mode == "RGB" and "transparency" in image.info:
            return _check_full_range(_deep_transparent_colour(encoded, image))
        return pixels_of(image, bits)


def pixels_of(image: Image.Image, bits: int | None = None) -> np.ndarray:
    """Return the upright uint8 RGB pixels of an open image, without changing the image.

    `bits` is the depth that the image's file states, if the caller knows it.
    """
    bits = bits or (16 if image.mode.startswith("I") else 8)
    upright = image if orientation(image) == 1 else ImageOps.exif_transpose(image)
    # Pillow widens other depths to 8 or 16 bits, but leaves a TIFF's 12 as they are.
    pixels = np.asarray(_as_rgb(upright, grey_bits=12 if bits == 12 else 16))
    return _check_full_range(pixels) if bits >= 16 else pixels


def fit(pixels: np.ndarray, size: int) -> np.ndarray:
    """Scale the longer side to `size`, and centre the result on a black square."""
    if pixels.shape[:2] == (size, size):
        return pixels
    scale = size / max(pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    square = np.zeros((size, size, 3), np.uint8)
    scaled = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    square[top : top + height, left : left + width] = np.asarray(scaled)
    return square


def image_shape(encoded: Encoded) -> tuple[int, int]:
    """Return the upright (height, width), without checking the rest of the file."""
    with opened(encoded) as image:
        if image.format == "TIFF":
            image.load()  # Until then, some releases of Pillow give the unturned size.
        on_its_side = orientation(image) >= 5
        return (image.width, image.height) if on_its_side else (image.height, image.width)


@contextmanager
def opened(encoded: Encoded) -> Iterator[Image.Image]:
    """Yield the image with only its header read, and turn Pillow's errors into `ImageError`."""
    if not len(encoded):
        raise ImageError("the image is empty")
    too_large = f"the limit is {MAX_PIXELS:,} pixels, so scale it down first"
    try:
        image = Image.open(io.BytesIO(encoded), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(f"the image is {image.width}x{image.height}; {too_large}")
        if image.format == "PNG" and image.mode in ("1", "L") and "transparency" in image.info:
            # Pillow scales pixels of under 8 bits to 255, but not always the transparent value.
            largest = 2 ** _bits(image, encoded) - 1
            if image.info["transparency"] <= largest:
                image.info["transparency"] *= 255 // largest
        yield image
    except Image.DecompressionBombError as error:
        raise ImageError(f"the image is too large; {too_large}") from error
    except Image.UnidentifiedImageError as error:
        raise ImageError(_why_unknown(bytes(encoded[:32]))) from error
    except _PILLOW_ERRORS as error:
        raise ImageError(f"the image is damaged ({error})") from error


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is left to apply, from 1 (upright) to 8."""
    if image.format == "TIFF":  # Pillow turns these as it loads them.
        return 1
    value = image.getexif().get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _turned_upright(pixels: np.ndarray, exif_orientation: int) -> np.ndarray:
    if exif_orientation == 1:
        return pixels
    mirrored = pixels[:, ::-1] if exif_orientation in MIRRORED else pixels
    return np.ascontiguousarray(np.rot90(mirrored, QUARTER_TURNS[exif_orientation - 1]))


def _plain_jpeg_shape(encoded: Encoded) -> tuple[int, ...] | None:
    """Return (height, width) if the tables follow the JFIF header, so there is no EXIF or CMYK."""
    # The decoder would free the GIL for a microsecond, and then queue for it behind other threads.
    if usual := _USUAL_HEADER.match(encoded):
        return struct.unpack(">HH", usual[1])
    if encoded[:6] == _JFIF and encoded[20:22] == b"\xff\xdb":
        return decode_jpeg_header(encoded)[:2]
    return None


@cache
def _formats() -> list[str]:
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in (*COMMON_FORMATS, "TIFF", "AVIF", "HEIF") if name in Image.OPEN]


def _why_unknown(start: bytes) -> str:
    if b"ftypavi" in start and "AVIF" not in _formats():
        return "AVIF needs Pillow 11.3 or later; run `pip install --upgrade pillow`"
    if re.search(rb"ftyp(he[iv]|mif1|msf1)", start) and "HEIF" not in _formats():
        return "HEIC needs an extra; run `pip install 'oneflow-face[heic]'`"
    return "not a JPEG, PNG, PGM, PPM, BMP, WebP, TIFF, AVIF or HEIC image"


def _bits(image: Image.Image, encoded: Encoded) -> int:
    """Return the depth of a sample as the file states it. The image must not be loaded yet."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    if isinstance(image, PpmImageFile):
        # The header ends in the value of white, and Pillow scales by it.
        return 16 if bytes(encoded[: image.tile[0][2]]).split()[-1] == b"65535" else 8
    return encoded[24] if image.format == "PNG" else 8


def _deep_transparent_colour(encoded: Encoded, image: Image.Image) -> np.ndarray:
    """Find a 16-bit transparent colour with OpenCV, since Pillow keeps only the high bytes."""
    import cv2

    upright = ImageOps.exif_transpose(image) if orientation(image) > 1 else image
    deep = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if deep is None or deep.shape[1::-1] != upright.size:
        raise ImageError("its 16-bit colours cannot be read; save it with 8 bits")
    deep = deep[..., ::-1]
    deep[(deep == image.info["transparency"]).all(axis=2)] = 0
    return (deep // 256).astype(np.uint8, order="C")


def _check_full_range(high_bytes: np.ndarray) -> np.ndarray:
    """Refuse a 16-bit image that may be dark, or may hold a camera's 10, 12 or 14 bits unscaled."""
    if high_bytes.max() < _LEAST_HIGH_BYTE:
        raise ImageError(
            "it has 16 bits but uses at most the low 14, so it is either very dark or not scaled; "
            "save it with 8 bits, at the brightness that it should have"
        )
    return high_bytes


def _as_rgb(image: Image.Image, grey_bits: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey at 255.
        values = np.array(image)
        if values.dtype.kind == "f" or values.min() < 0 or values.max() >> 16:
            raise ImageError(
                "its values are not whole numbers of 8 or 16 bits; save it with 8 bits"
            )
        values[values == image.info.get("transparency", 0)] = 0
        image = Image.fromarray((values >> (grey_bits - 8)).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    return image.convert("RGB")
