"""Text files as people save them: Unicode or a Windows code page, with any line ending."""

import codecs
import io
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from charset_normalizer import from_bytes

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30
MAX_LINE = 1 << 20

_BLOCK_BYTES = 1 << 20
_SAMPLED_BLOCKS = 16

# Offered every code page, the library takes short Windows-1252 files for Big5 or Windows-1250.
# Windows-1252 lacks five bytes, and Windows-1256 has a character for each of the 256, so names in
# any other code page are misspelt but stay distinct.
_CODE_PAGES = ["cp1252", "cp1256"]
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", *_CODE_PAGES]


def read_text(path: str | Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with "\\n" line ends and no byte-order mark."""
    return decode_text(read_bytes(path, max_bytes), path)


class Lines:
    """The lines of `read_text` without their ends, in a few megabytes whatever the file's size."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self.in_code_page = False
        """Whether the lines so far rest on a guess, so that any character may stand for another."""

    def __iter__(self) -> Iterator[str]:
        newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
        for at, text in enumerate(self._texts()):
            if "\0" in text:
                raise _not_text(self.path)
            *lines, rest = (rest + newlines.decode(text if at else text.lstrip("\ufeff"))).split(
                "\n"
            )
            if len(rest) > MAX_LINE:
                raise UserError(
                    f"{self.path} has a line of over {MAX_LINE:,} characters. Check the path."
                )
            yield from lines
        if rest := rest.rstrip("\x1a"):
            yield rest

    def _texts(self) -> Iterator[str]:
        blocks = _blocks(self.path, MAX_BYTES)
        for block in blocks:
            if not block.isascii() or b"\0" in block:
                break
            yield block.decode()  # The same in every encoding, so it tells the library nothing.
        else:
            return
        sample = [block, *islice(blocks, _SAMPLED_BLOCKS - 1)]
        encoding = _encoding(b"".join(sample), self.path)
        self.in_code_page = encoding in _CODE_PAGES
        try:
            yield from codecs.iterdecode(chain(sample, blocks), encoding)
        except UnicodeError:
            raise UserError(
                f"{self.path} starts as {encoding}, but does not go on so. Save it as UTF-8."
            ) from None


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """The content of a file or pipe of at most `max_bytes`."""
    return b"".join(_blocks(path, max_bytes))


def decode_text(data: bytes, path: str | Path) -> str:
    """As `read_text`, for bytes that came from `path`. A guess at the encoding is warned of."""
    try:
        text = data.decode(_encoding(data, path))
    except UnicodeError:
        raise _not_text(path) from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _blocks(path: str | Path, max_bytes: int) -> Iterator[bytes]:
    size = 0
    try:
        with Path(path).open("rb") as file:
            stated = Path(path).stat().st_size
            while stated <= max_bytes and (block := file.read(_BLOCK_BYTES)):
                # End between two characters, so that a sample of blocks is valid text too.
                for _ in range(256):
                    if block[-2:].isascii():
                        break
                    block += file.read(4)
                if (size := size + len(block)) > max_bytes:
                    break
                yield block
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if max(size, stated) > max_bytes:
        raise UserError(
            f"{path} is over the limit of {max_bytes >> 20:,} MiB for this kind of file. "
            "Check that it is the right one."
        )


def _encoding(data: bytes, path: str | Path) -> str:
    # A code page is hardly ever valid UTF-8, yet the library may find it the better prose.
    if b"\0" not in data:
        with suppress(UnicodeError):
            data.decode()
            return "utf_8"
    match = from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        # Any even number of bytes is valid UTF-16, but a line of it has a zero byte.
        cp_exclusion=[] if b"\0" in data else ["utf_16_le", "utf_16_be"],
        threshold=math.inf,  # Paths and numbers are not prose, and need not look like it.
        preemptive_behaviour=False,  # A word such as "coding" in a table declares nothing.
    ).best()
    if match is None or "\0" in str(match):
        raise _not_text(path)
    if not match.bom and match.encoding not in ("ascii", "utf_8"):
        log.warning(
            "Reading %s as %s, which is a guess. If names look wrong, save it as UTF-8 with a "
            "byte-order mark.",
            path,
            match.encoding,
        )
    return match.encoding


def _not_text(path: str | Path) -> UserError:
    return UserError(f"{path} is not a text file, or is damaged. Check the path.")
