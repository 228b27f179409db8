"""Training reads parts. Any other source is converted once, and its copy is found again later."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from oneflow_face.data.datasets.files import ImageFiles, LooseImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.open import Source
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.convert.options import DEFAULT_IMAGE_SIZE
from oneflow_face.system import atomic
from oneflow_face.system.cache import cache_path, is_writable
from oneflow_face.system.destination import create_folder, restrict
from oneflow_face.system.lock import locked

log = logging.getLogger(__name__)

_STAMP = "source.json"


def as_parts(source: Source, image_size: int = DEFAULT_IMAGE_SIZE) -> OFRecordImages:
    """Open a source as OFRecord parts, converting it unless a current copy exists.

    One process converts while the others wait. Packed records are not resized to `image_size`.
    """
    if source.reader is OFRecordImages:
        return OFRecordImages(source.path, source.options)
    path = Path(os.path.abspath(source.path))  # noqa: PTH100 - a link's copy lies beside the link.
    size = image_size if issubclass(source.reader, ImageFiles) else None
    places = [path.with_name(f"{path.name}.parts"), cache_path("datasets", path.resolve())]
    places = [place.with_name(f"{place.name}-{size}") if size else place for place in places]
    for place in places:
        with suppress(OSError):
            if (place / _STAMP).is_file():  # The source may have been made private since.
                restrict(place, like=_originals(source))
    stamp = _stamp(source)
    if not (copy := _current_copy(places, stamp)):
        with locked(path.parent, lambda: log.info("Waiting for the conversion of %s.", path)):
            copy = _current_copy(places, stamp) or _make_copy(source, places, stamp, size)
    log.info("Reading %s from its converted copy, %s.", source.path, copy)
    return OFRecordImages(copy)


def _originals(source: Source) -> list[Path] | None:
    """List the files that someone must be able to read to be allowed to read the copy.

    Loose images give None, which makes their copy private.
    """
    if issubclass(source.reader, LooseImages):
        return None
    return list(filter(Path.is_file, [source.path, *source.sidecars, *source.folder.glob("*.bin")]))


def _current_copy(places: list[Path], stamp: str) -> Path | None:
    for copy in places:
        with suppress(OSError):
            if (copy / _STAMP).read_bytes() == stamp.encode() and parts_folder(copy):
                return copy
    return None


def _make_copy(source: Source, places: list[Path], stamp: str, image_size: int | None) -> Path:
    beside, cached = places
    size = sum(file.stat().st_size for file in (source.path, *source.sidecars) if file.is_file())
    # Images that are checked pass through a scratch file.
    copy = beside if _has_room(beside, 2 * size if image_size else size) else cached
    log.info("Converting %s, once.", source.path)
    create_folder(copy, like=_originals(source))
    try:
        atomic.remove(copy / _STAMP)
        convert([source.path], copy, image_size=image_size, reading=source.options, overwrite=True)
    finally:
        with suppress(OSError):  # It is empty only after a refusal.
            copy.rmdir()
    atomic.write_text(copy / _STAMP, stamp)
    restrict(copy, like=_originals(source))
    return copy


def _stamp(source: Source) -> str:
    """Return text that changes when the source does, or the way in which it is read."""
    files = [source.path, *source.sidecars]
    if source.options.landmarks:
        files.append(Path(source.options.landmarks).expanduser())
    # A folder's own time also changes with files that are no images, such as a new pair set.
    facts = {file.name: file.stat() for file in files if file.is_file()}
    stamp = {
        "version": 2,
        "files": {name: [each.st_size, each.st_mtime_ns] for name, each in facts.items()},
        "options": source.options.given(),
    }
    if issubclass(source.reader, LooseImages):
        # A folder or a list says nothing of changes to its images, so each file is checked.
        images, digest = cast(LooseImages, source.open()), hashlib.sha256()
        for row in range(len(images)):
            with suppress(OSError):
                file = images.file(row).stat()
                digest.update(ascii((images.name(row), file.st_size, file.st_mtime_ns)).encode())
        stamp["images"] = digest.hexdigest()
    return json.dumps(stamp)


def _has_room(copy: Path, size: int) -> bool:
    folder = copy if copy.is_dir() else copy.parent
    usage = shutil.disk_usage(folder)
    # Another user's copy is not reused, as only its owner could make it private.
    is_ours = not copy.is_dir() or copy.stat().st_uid == os.geteuid()
    return is_ours and is_writable(folder) and (usage.free > 1.05 * size or not usage.total)
