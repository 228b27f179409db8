"""A zip archive, whose images are read in place."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from stat import S_ISLNK
from typing import BinaryIO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np

from oneflow_face.data.formats.containers.members import LINK, Member, damaged, tidy_name
from oneflow_face.data.formats.image_folder import PathList, is_image_name
from oneflow_face.data.images.file import MAX_IMAGE_BYTES, TOO_LARGE, ImageError
from oneflow_face.errors import UserError

_METHODS = (ZIP_STORED, ZIP_DEFLATED, ZIP_BZIP2, ZIP_LZMA)
_ENCRYPTED, _UTF_8 = 0x1, 0x800
_FIELDS = ("header_offset", "compress_size", "file_size", "CRC", "compress_type", "flag_bits")
_DAMAGE = (
    BadZipFile,
    EOFError,
    OSError,
    ValueError,
    OverflowError,
    NotImplementedError,
    zlib.error,
    lzma.LZMAError,
)


def zip_members(file: BinaryIO) -> Iterator[Member]:
    """List the files from the archive's directory, without reading any."""
    path = Path(file.name)
    for index, entry in enumerate(_open(file, path).infolist()):
        name = _name_of(entry)
        if not name or name.endswith("/"):
            continue
        name = tidy_name(name)
        if not is_image_name(name):
            yield Member(name)
        elif entry.flag_bits & _ENCRYPTED:
            raise UserError(f"{path} is encrypted. Unpack it, and give the folder.")
        elif entry.compress_type not in _METHODS:
            raise UserError(
                f"{path} is compressed by method {entry.compress_type} (9 is Deflate64), which "
                "is not read. Unpack it, and give the folder."
            )
        elif S_ISLNK(entry.external_attr >> 16):
            yield Member(name, problem=LINK)
        elif entry.file_size > MAX_IMAGE_BYTES:
            yield Member(name, problem=TOO_LARGE)
        else:
            yield Member(name, entry.file_size, place=index)


class OpenZip:
    """Reads members by their index, for one thread at a time.

    zipfile keeps about 500 bytes of objects for each member, so the directory moves into arrays.
    """

    def __init__(self, path: Path) -> None:
        self._zip, self._names = _open(path, path), PathList()
        entries = self._zip.infolist()
        fields = np.dtype((np.uint64, len(_FIELDS)))
        self._fields = np.fromiter(map(attrgetter(*_FIELDS), entries), fields, len(entries))
        for entry in entries:
            self._names.append(entry.orig_filename)
        self._zip.filelist, self._zip.NameToInfo = [], {}

    def read(self, index: int) -> bytes:
        entry = ZipInfo(self._names[index])
        for field, value in zip(_FIELDS, self._fields[index].tolist(), strict=True):
            setattr(entry, field, value)
        try:
            with self._zip.open(entry) as member:
                return member.read(entry.file_size + 1)  # Reading to the end compares the CRC.
        except _DAMAGE as error:
            raise ImageError(f"the archive is damaged here ({error})") from None


def _open(file: BinaryIO | Path, path: Path) -> ZipFile:
    try:
        return ZipFile(file)
    except _DAMAGE as error:
        raise damaged(path, error) from None


def _name_of(entry: ZipInfo) -> str:
    """Windows may write backslashes, and macOS writes UTF-8 without saying so."""
    name = entry.filename
    if not (name.isascii() or entry.flag_bits & _UTF_8):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
