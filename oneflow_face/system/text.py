"""Text files as people save them: UTF-8, UTF-16 or Windows-1252, with any line ending."""

import codecs
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from oneflow_face.errors import UserError

MAX_BYTES = 8 << 30
MAX_LINE = 1 << 20

_BLOCK_BYTES = 1 << 20
# Nearly all bytes are valid Windows-1252, and no threshold of the library tells a short GBK name
# from José. So we refuse what Western names never have: four accents in a row, a word without a
# plain letter (GBK, Cyrillic), or the two halves of a UTF-8 letter.
_NOT_WESTERN = re.compile(r"[^\0-~]{4}|(?<!\w)[^\0-~]{2,}(?!\w)|Ã[^\0-~À-ÿ]")


def read_text(path: str | Path, max_bytes: int = MAX_BYTES) -> str:
    """Return the file's text, with "\\n" line ends and no byte-order mark."""
    return decode_text(read_bytes(path, max_bytes), path)


def decode_text(data: bytes, path: str | Path) -> str:
    """Decode bytes that came from `path`, in the same way as `read_text`."""
    return "".join(_decoded([data], path)).rstrip("\x1a")


def read_lines(path: str | Path) -> Iterator[str]:
    """Yield the lines of `read_text` without their ends, holding only a few megabytes."""
    rest = ""
    for text in _decoded(_blocks(path, MAX_BYTES), path):
        *lines, rest = (rest + text).split("\n")
        if len(rest) > MAX_LINE:
            raise UserError(f"{path} has a line of over {MAX_LINE:,} characters. Check the path.")
        yield from lines
    if rest := rest.rstrip("\x1a"):
        yield rest


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """Return the content of a file or pipe of at most `max_bytes`."""
    return b"".join(_blocks(path, max_bytes))


def _blocks(path: str | Path, max_bytes: int) -> Iterator[bytes]:
    size = 0
    try:
        with Path(path).open("rb") as file:
            stated = Path(path).stat().st_size
            while stated <= max_bytes and (block := file.read(_BLOCK_BYTES)):
                # End between two characters, so that each block is valid text by itself.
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


def _decoded(blocks: Iterable[bytes], path: str | Path) -> Iterator[str]:
    """Decode a file's blocks. The first that is not plain ASCII settles the encoding."""
    encoding, decoder = "", codecs.getincrementaldecoder("ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for number, block in enumerate(blocks):
            if not encoding and (b"\0" in block or not block.isascii()):
                encoding = _encoding(block, path)
                decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(block)
            if "\0" in text or (encoding == "cp1252" and _NOT_WESTERN.search(text)):
                raise _not_text(path)
            yield newlines.decode(text if number else text.lstrip("\ufeff"))
        yield newlines.decode(decoder.decode(b"", final=True), final=True)
    except UnicodeError:
        raise _not_text(path) from None


def _encoding(data: bytes, path: str | Path) -> str:
    matches = from_bytes(
        data,
        # Every line of UTF-16 has a zero byte, and no line of the other two has.
        cp_isolation=["utf_16_le", "utf_16_be"] if b"\0" in data else ["utf_8", "cp1252"],
        threshold=math.inf,  # Paths and numbers are not prose, and need not look like it.
        preemptive_behaviour=False,  # A word such as "coding" in a table declares nothing.
    )
    if not matches:
        raise _not_text(path)
    # Valid UTF-8 is no accident, even where the library finds the other reading better prose.
    return min(matches, key=lambda match: match.encoding != "utf_8").encoding


def _not_text(path: str | Path) -> UserError:
    return UserError(
        f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. Check the path, or save it "
        "as UTF-8."
    )
