"""A folder for each person, with that person's images inside."""

import os
import posixpath
import re
import unicodedata
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .png .pgm .ppm .bmp .webp .jfif .jpe .tif .tiff .avif .heic .heif".split()  # noqa: SIM905
)

HIDDEN = "a hidden or system file"
IN_NOBODYS_FOLDER = "not in a person's folder"
NOT_AN_IMAGE = "not an image file"

_OTHER_PICTURES = re.compile(
    r"\.(gif|jp2|j2k|jxl|jxr|psd|tga|pbm|pnm|pcx|exr|hif|mpo|dcm"
    r"|dng|raw|cr2|cr3|nef|arw|orf|raf|rw2)$"
)
_DIGITS = re.compile(r"([0-9]{1,200})")
_UNREACHABLE = "cannot be listed"
_LEADS_NOWHERE = f"{_UNREACHABLE}: the link leads nowhere"
_READ_ALREADY = "a link to a folder that is read already, or to one above it"
_THREADS = 8
_PEOPLE_AT_ONCE = 1024


class Skipped(NamedTuple):
    where: str
    reason: str


class PathList:
    """Tens of millions of relative paths in one buffer, with no Python object for each."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def append(self, path: str) -> None:
        self._text += path.encode(errors="surrogateescape")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode(errors="surrogateescape")


@dataclass
class FolderScan:
    people: list[str] = field(default_factory=list)
    """The people's folders that hold images, relative to the root and in `natural_order`."""
    counts: list[int] = field(default_factory=list)
    """How many images each of them holds."""
    paths: PathList = field(default_factory=PathList)
    """Every image, relative to the root, grouped by person."""
    skipped: list[Skipped] = field(default_factory=list)
    loose_images: int = 0
    """How many images lie above the people's folders."""

    @property
    def unreachable(self) -> list[Skipped]:
        """The folders that could not be listed, and the links that lead nowhere."""
        return [each for each in self.skipped if each.reason.startswith(_UNREACHABLE)]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def why_unsupported(name: str) -> str:
    """Say why a picture with this name is left out. A name that is no picture's gives nothing."""
    is_picture = _OTHER_PICTURES.search(name.lower())
    return "this format is not read; save it as JPEG" if is_picture else ""


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort as people count (s2 before s10), alike on every system and in every locale."""
    return sorted(names, key=natural_key)


def natural_key(name: str) -> tuple[list[str | int], str]:
    pieces = _DIGITS.split(unicodedata.normalize("NFC", name))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


def scan_folder(root: Path, depth: int = 1) -> FolderScan:
    """List the images anywhere below each folder that is `depth` deep, without opening them."""
    scan, candidates, reached = FolderScan(), [""], {root.resolve()}
    for _ in range(depth):
        candidates = [each for at in candidates for each in _subfolders(root, at, reached, scan)]
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(candidates), _PEOPLE_AT_ONCE):
            batch = candidates[start : start + _PEOPLE_AT_ONCE]
            found = pool.map(lambda person: _scan_person(root, person, reached, set()), batch)
            for person, (images, left_out) in zip(batch, found, strict=True):
                scan.skipped += left_out
                if images:
                    scan.people.append(person)
                    scan.counts.append(len(images))
                for image in images:
                    scan.paths.append(image)
    return scan


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    """Return a folder's entries by name, in `natural_order`."""
    with os.scandir(folder) as found:
        entries = {entry.name: entry for entry in found}
    return {name: entries[name] for name in natural_order(entries)}


def _subfolders(root: Path, folder: str, reached: set[Path], scan: FolderScan) -> list[str]:
    """List a folder's subfolders. Follow a link unless it would show an image twice."""
    try:
        entries = _entries(root / folder)
    except OSError as error:
        if not folder:
            raise
        scan.skipped.append(Skipped(str(root / folder), f"{_UNREACHABLE}: {error.strerror}"))
        return []
    folders = []
    for name, entry in entries.items():
        if is_hidden(name):
            reason = HIDDEN
        elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 - loops too.
            reason = _LEADS_NOWHERE
        elif not entry.is_dir():
            reason = IN_NOBODYS_FOLDER
            scan.loose_images += is_image_name(name)
        elif entry.is_symlink() and not _follow(Path(entry), root, reached, reached):
            reason = _READ_ALREADY
        else:
            folders.append(posixpath.join(folder, name))
            continue
        scan.skipped.append(Skipped(entry.path, reason))
    return folders


def _follow(link: Path, root: Path, reached: set[Path], followed: set[Path]) -> bool:
    """Tell whether a link leads outside both sets of folders. If so, add it to `followed`."""
    target = link.resolve()
    if any(each.resolve().is_relative_to(target) for each in (root, link.parent)):
        return False
    for folder in (target, *target.parents):
        if folder in reached or folder in followed:
            return False
        if is_hidden(folder.name):  # The scan does not get there by itself.
            break
    followed.add(target)
    return True


def _scan_person(
    root: Path, folder: str, reached: set[Path], followed: set[Path]
) -> tuple[list[str], list[Skipped]]:
    """List the images below a folder. `followed` holds the targets of this person's links."""
    try:
        entries = _entries(root / folder)
    except OSError as error:
        return [], [Skipped(str(root / folder), f"{_UNREACHABLE}: {error.strerror}")]
    images: list[str] = []
    skipped: list[Skipped] = []
    for name, entry in entries.items():
        if is_hidden(name):
            skipped.append(Skipped(entry.path, HIDDEN))
        elif is_image_name(name) and not entry.is_dir(follow_symlinks=False):
            images.append(f"{folder}/{name}")
        elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 - loops too.
            skipped.append(Skipped(entry.path, _LEADS_NOWHERE))
        elif not entry.is_dir():
            skipped.append(Skipped(entry.path, NOT_AN_IMAGE))
        elif entry.is_symlink() and not _follow(Path(entry), root, reached, followed):
            skipped.append(Skipped(entry.path, _READ_ALREADY))
        else:
            deeper, left_out = _scan_person(root, f"{folder}/{name}", reached, followed)
            images += deeper
            skipped += left_out
    if not images:
        skipped.append(Skipped(str(root / folder), "a folder with no images"))
    return images, skipped


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db")
