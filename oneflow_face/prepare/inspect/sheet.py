"""Draw a contact sheet."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.decode import decode, fit
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.system import atomic

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SIDE, _CAPTION, _GAP = 112, 16, 6


def write_sheet(path: Path, images: Images, rows: Sequence[int], captions: Sequence[str]) -> None:
    """Draw the images as training sees them. One that cannot be read gets a red square."""
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"cannot write a sheet as {path}. End its name in {', '.join(_FORMATS)}.")
    columns = max(1, math.ceil(math.sqrt(len(rows))))
    lines = math.ceil(len(rows) / columns)
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, lines * height + _GAP), "white")
    for index, (row, caption) in enumerate(zip(rows, captions, strict=True)):
        line, column = divmod(index, columns)
        sheet.paste(_cell(images, row, caption), (_GAP + column * width, _GAP + line * height))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as temporary:
        sheet.save(temporary, _FORMATS[path.suffix.lower()])


def _cell(images: Images, row: int, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    pen = ImageDraw.Draw(cell)
    try:
        cell.paste(Image.fromarray(fit(decode(images.image(row)), _SIDE)))
    except ImageError:
        pen.rectangle((0, 0, _SIDE - 1, _SIDE - 1), "firebrick")
        pen.text((4, 4), "unreadable", "white")
    # Pillow's built-in font has no other letters, and would draw each as the same box.
    legible = " ".join(caption[:40].split()).encode("ascii", "backslashreplace").decode()
    pen.text((0, _SIDE + 2), legible, "black")
    return cell
