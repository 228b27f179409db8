"""Decoding image files by one rule: upright, 8-bit RGB, fitted into a black square."""

import io
import logging
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageOps
from simplejpeg import decode_jpeg, decode_jpeg_header

from oneflow_face.data.images.file import ImageError as ImageError

log = logging.getLogger(__name__)

MAX_PIXELS = 80_000_000
COMMON_FORMATS = ("JPEG", "MPO", "PNG", "PPM", "BMP", "WEBP")

_SENSOR_BITS = (8, 10, 12)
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


def decode(encoded: Encoded) -> np.ndarray:
    """Return the upright image at its own size, as uint8 RGB (height, width, 3)."""
    with opened(encoded) as image:
        if image.format == "JPEG" and image.mode != "CMYK" and orientation(image) == 1:
            try:
                return decode_jpeg(encoded)
            except ValueError as error:
                # Pillow forgives harmless flaws, but it would also paint missing rows grey.
                if "premature end" in str(error).lower():
                    raise ImageError("the JPEG is cut short") from error
        sixteen_bit_colour = image.mode in ("RGB", "RGBA") and _bits(image, encoded) == 16
        pixels = pixels_of(image)
        if sixteen_bit_colour and (pixels.max() < 64 or "transparency" in image.info):
            return _deep_colour(encoded, image)
        return pixels


def pixels_of(image: Image.Image) -> np.ndarray:
    """Return the upright uint8 RGB pixels of an open image, without changing the image."""
    upright = image if orientation(image) == 1 else ImageOps.exif_transpose(image)
    return np.asarray(_as_rgb(upright))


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
    """Return the stored depth of a sample. Pillow gives colours and shallow greys 8 bits."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    return encoded[24] if image.format == "PNG" else 8


def _deep_colour(encoded: Encoded, image: Image.Image) -> np.ndarray:
    """Decode 16-bit colour with OpenCV, since Pillow keeps only the high bytes."""
    import cv2

    upright = ImageOps.exif_transpose(image) if orientation(image) > 1 else image
    deep = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if deep is None or deep.shape[1::-1] != upright.size:
        raise ImageError("its 16-bit colours cannot be read; save it with 8 bits")
    deep = deep[..., ::-1]
    if "transparency" in image.info:
        deep[(deep == image.info["transparency"]).all(axis=2)] = 0
    shallow = Image.fromarray(_eight_bits(deep))
    if upright.mode == "RGBA":
        shallow.putalpha(upright.getchannel("A"))
    return np.asarray(_as_rgb(shallow))


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Keep the top 8 of the bits in use. Cameras often use only the low 10 or 12 of 16."""
    if values.dtype.kind == "f" or values.min() < 0 or values.max() >> 16:
        raise ImageError("its values are not whole numbers of 8 or 16 bits; save it with 8 bits")
    used = int(values.max()).bit_length()
    bits = next((bits for bits in _SENSOR_BITS if used <= bits), 16)
    if 0 < used <= 14:
        _warn_of_depth(bits)
    return (values >> (bits - 8)).astype(np.uint8, order="C")


@cache
def _warn_of_depth(bits: int) -> None:
    log.warning(
        "Some 16-bit images use only %s. Scale them to the full range to choose their brightness.",
        f"{bits} bits, and are read as {bits}-bit" if bits < 16 else "14 bits, and come out dark",
    )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips 16-bit grey at 255.
        values = np.array(image)
        values[values == image.info.get("transparency", 0)] = 0
        image = Image.fromarray(_eight_bits(values))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    return image.convert("RGB")
