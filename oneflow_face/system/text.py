"""Text files as people save them: any byte-order mark, UTF-16, any line ending."""

import codecs
import logging
from pathlib import Path

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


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
    """What is not Unicode is read as Windows-1252, with a warning."""
    encoding = _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding or b"\0" in data:
            raise UserError(
                f"{path} is not valid text at byte {error.start}. Save it as UTF-8."
            ) from None
        line = data.count(b"\n", 0, error.start) + 1
        log.warning("%s, line %d, is not UTF-8. Reading the file as Windows-1252.", path, line)
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} holds zero bytes, so it is not a text file. Check the path.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 of mostly ASCII text has a zero in every other byte.
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
