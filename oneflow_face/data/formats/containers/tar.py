"""One pass over a tar archive, however it is compressed."""

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from oneflow_face.data.formats.containers.members import (
    LINK,
    Member,
    damaged,
    missing_pyarrow,
    tidy_name,
)
from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.images.file import MAX_IMAGE_BYTES, TOO_LARGE

_CHUNK_BYTES = 1 << 20
_MAX_PADDING = 4 << 20
_END_MARK = bytes(tarfile.BLOCKSIZE)
_DAMAGE = (
    tarfile.TarError,
    EOFError,
    OSError,
    ValueError,
    RecursionError,
    zlib.error,
    lzma.LZMAError,
)


def _open_zstd(file: BinaryIO) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise missing_pyarrow(Path(file.name)) from None
    return pyarrow.input_stream(file, compression="zstd", buffer_size=_CHUNK_BYTES)


# By their first bytes, since browsers unpack or compress a download and keep its name.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


class _Stream:
    """The archive's bytes, going forward only. It remembers the last read, to show why tar ends."""

    def __init__(self, file: BinaryIO) -> None:
        start = file.read(8)
        file.seek(0)
        found = [each for magic, each in _DECOMPRESSORS.items() if re.match(magic, start)]
        self.is_plain, self.last = not found, b""
        self._file, self._position = found[0](file) if found else file, 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_IMAGE_BYTES:  # tarfile reads a name of any stated length.
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        self.last = self._file.read(size)
        self._position += len(self.last)
        return self.last

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("its members overlap")
        if self.is_plain:
            self._position = self._file.seek(position)
        while self._position < position and self.read(min(position - self._position, _CHUNK_BYTES)):
            pass

    def seekable(self) -> bool:
        return True


class TarPass:
    """Yields each file's header. Its content can be read only until the next header is taken."""

    def __init__(self, file: BinaryIO) -> None:
        self._stream = _Stream(file)
        self._tar: Any = tarfile.TarFile(fileobj=self._stream, encoding="utf-8")  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while header := self._tar.next():
            self._tar.members.clear()  # tarfile would keep every header.
            if not header.isdir():
                header.name = tidy_name(header.name)
                yield header
        # tarfile takes a missing or broken header for the end.
        if self._stream.last != _END_MARK:
            raise tarfile.ReadError("it stops before tar's end mark")
        # Reading to the very end also compares the compression's checksum.
        padding = self._stream.read(_MAX_PADDING)
        if len(padding) == _MAX_PADDING or padding.strip(b"\0"):
            raise tarfile.ReadError("it goes on after tar's end mark")

    def read(self, header: tarfile.TarInfo) -> bytes:
        if header.issparse():
            return self._tar.extractfile(header).read()
        if len(data := self._stream.read(header.size)) < header.size:
            raise tarfile.ReadError(f"it ends inside {header.name}")
        return data

    def image(self, header: tarfile.TarInfo, *, copy: bool) -> Member:
        """Describe an image. It is read if it cannot be read in place later, or with `copy`."""
        if not header.isreg():
            is_link = header.issym() or header.islnk()
            return Member(header.name, problem=LINK if is_link else "not a regular file")
        if header.size > MAX_IMAGE_BYTES:
            return Member(header.name, problem=TOO_LARGE)
        if self._stream.is_plain and not (copy or header.issparse()):
            return Member(header.name, header.size, place=header.offset_data)
        return Member(header.name, header.size, self.read(header))


@contextmanager
def tar_pass(file: BinaryIO) -> Iterator[TarPass]:
    """Begin a pass, and turn whatever shows damage into a message that names the file."""
    try:
        yield TarPass(file)
    except _DAMAGE as error:
        raise damaged(Path(file.name), error) from None


def tar_members(file: BinaryIO, *, copy: bool) -> Iterator[Member]:
    with tar_pass(file) as tar:
        for header in tar:
            yield (
                tar.image(header, copy=copy) if is_image_name(header.name) else Member(header.name)
            )
