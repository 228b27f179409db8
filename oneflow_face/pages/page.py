"""Fills a template that extends `frame.html`. Every value is escaped."""

import base64
import re
import time
from functools import cache
from pathlib import Path

import numpy as np
import simplejpeg
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import oneflow_face
from oneflow_face.system import atomic
from oneflow_face.system.destination import create_file

THUMBNAIL = 96
"""The side of a picture, in pixels."""

_PICTURE = "data:image/jpeg;base64,"


def write_page(
    path: Path, package: str, template: str, *, durable: bool = True, **values: object
) -> None:
    """Write a page from `template`, which lies in the `templates` folder of `package`.

    A page with faces on it is private.
    """
    stamp = {"written": time.strftime("%Y-%m-%d at %H:%M:%S %Z")}
    page = _templates(package).get_template(template).render(values | stamp)
    with atomic.replacing(path, durable=durable) as temporary:
        if _PICTURE in page:
            create_file(temporary)
        # A path may hold bytes that are not UTF-8.
        temporary.write_text(page, encoding="utf-8", errors="replace")


def thumbnail(pixels: np.ndarray) -> str:
    """Encode uint8 RGB as an image's `src`. No file's metadata reaches the page this way."""
    jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=80)
    return _PICTURE + base64.b64encode(jpeg).decode()


def _breakable(name: object) -> Markup:
    """Let a line break between the words of a path, after a slash or an underscore."""
    return Markup("<wbr>").join(re.split(r"(?<=[/\\_])(?=[^/\\_])", str(name)))


@cache
def _templates(package: str) -> Environment:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shown"] = format
    templates.filters["breakable"] = _breakable
    templates.globals["version"] = oneflow_face.__version__
    return templates
