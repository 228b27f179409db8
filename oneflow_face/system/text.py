"""Text files as people save them: Unicode or a Windows code page, with any line ending."""

import logging
import math
from pathlib import Path

from charset_normalizer import from_bytes

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30

# Offered every code page, the library takes short Windows-1252 files for Big5 or Windows-1250.
# Windows-1252 lacks five bytes, and Windows-1256 has a character for each of the 256, so names in
# any other code page are misspelt but stay distinct.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1256"]


def read_text(path: str | Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with "\\n" line ends and no byte-order mark."""
    return decode_text(read_bytes(path, max_bytes), path)


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """The content of a file or pipe of at most `max_bytes`."""
    chunks: list[bytes] = []
    size = 0
    try:
        with Path(path).open("rb") as file:
            stated = Path(path).stat().st_size
            while max(size, stated) <= max_bytes and (chunk := file.read(1 << 20)):
                chunks.append(chunk)
                size += len(chunk)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, stated) > max_bytes:
        raise UserError(
            f"{path} is over the limit of {max_bytes >> 20:,} MiB for this kind of file. "
            "Check that it is the right one."
        )
    return b"".join(chunks)


def decode_text(data: bytes, path: str | Path) -> str:
    """As `read_text`, for bytes that came from `path`. A guess at the encoding is warned of."""
    match = from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        # Any even number of bytes is valid UTF-16, but a line of it has a zero byte.
        cp_exclusion=[] if b"\0" in data else ["utf_16_le", "utf_16_be"],
        threshold=math.inf,  # Paths and numbers are not prose, and need not look like it.
        preemptive_behaviour=False,  # A word such as "coding" in a table declares nothing.
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise UserError(f"{path} is not a text file, or is damaged. Check the path.")
    if not match.bom and match.encoding not in ("ascii", "utf_8"):
        log.warning(
            "Reading %s as %s, which is a guess. If names look wrong, save it as UTF-8 with a "
            "byte-order mark.",
            path,
            match.encoding,
        )
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
