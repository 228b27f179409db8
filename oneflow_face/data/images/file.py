"""An image file's bytes. No image library is imported, as a plain conversion needs none."""

import stat
from pathlib import Path

from oneflow_face.errors import UserError

MAX_IMAGE_BYTES = 64 << 20
TOO_LARGE = f"larger than the limit of {MAX_IMAGE_BYTES:,} bytes"


class ImageError(UserError):
    """An image that cannot be read. The caller knows where it came from, and adds that."""


def read_image_file(path: Path) -> bytes:
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):
            raise ImageError("not a regular file")
        if facts.st_size > MAX_IMAGE_BYTES:
            raise ImageError(TOO_LARGE)
        return path.read_bytes()
    except FileNotFoundError:
        raise ImageError("no such file") from None
    except (OSError, ValueError) as error:
        raise ImageError(getattr(error, "strerror", str(error))) from None
