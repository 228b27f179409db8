"""Training reads parts. Any other source is converted once, and its copy is found again later."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from oneflow_face.data.datasets.files import LooseImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.open import Source
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.prepare.convert.convert import DEFAULT_IMAGE_SIZE, convert
from oneflow_face.system import atomic
from oneflow_face.system.cache import cache_path, is_writable
from oneflow_face.system.lock import locked

log = logging.getLogger(__name__)

_STAMP = "source.json"


def as_parts(
    source: Source, image_size: int = DEFAULT_IMAGE_SIZE, label_column: str | None = None
) -> OFRecordImages:
    """One process converts, while the others wait for it. Packed images keep their own size."""
    if source.reader is OFRecordImages:
        return OFRecordImages(source.path, source.options)
    path = Path(os.path.abspath(source.path))  # noqa: PTH100 - a link's copy lies beside the link.
    size = image_size if issubclass(source.reader, LooseImages) else None
    places = [path.with_name(f"{path.name}.parts"), cache_path("datasets", path.resolve())]
    places = [place.with_name(f"{place.name}-{size}") if size else place for place in places]
    stamp = _stamp(source)
    if not (copy := _current_copy(places, stamp)):
        with locked(path.parent, lambda: log.info("Waiting for the conversion of %s.", path)):
            copy = _current_copy(places, stamp) or _make_copy(
                source.path, places, stamp, size, label_column
            )
    log.info("Reading %s from its converted copy, %s.", source.path, copy)
    return OFRecordImages(copy)


def _current_copy(places: list[Path], stamp: str) -> Path | None:
    for copy in places:
        with suppress(OSError):
            if (copy / _STAMP).read_bytes() == stamp.encode() and parts_folder(copy):
                return copy
    return None


def _make_copy(
    path: Path, places: list[Path], stamp: str, image_size: int | None, label_column: str | None
) -> Path:
    beside, cached = places
    copy = beside if _has_room(beside, path.stat().st_size) else cached
    log.info("Converting %s, once.", path)
    atomic.remove(copy / _STAMP)
    reading = SourceOptions(label_column=label_column)
    convert([path], copy, image_size=image_size, reading=reading, overwrite=True)
    atomic.write_text(copy / _STAMP, stamp)
    return copy


def _stamp(source: Source) -> str:
    """Text that changes when the source does."""
    facts = source.path.stat()
    stamp = {"version": 1, "size": facts.st_size, "mtime_ns": facts.st_mtime_ns}
    if not issubclass(source.reader, LooseImages):
        return json.dumps(stamp)
    # A folder or a list says nothing of changes to its images, so each is asked.
    images, digest = cast(LooseImages, source.open()), hashlib.sha256()
    for row in range(len(images)):
        with suppress(OSError):
            file = images.file(row).stat()
            digest.update(ascii((images.name(row), file.st_size, file.st_mtime_ns)).encode())
    if source.path.is_file():  # One list gives other labels when another column is taken.
        digest.update(images.labels.tobytes())
    # A folder's own time also changes with files that are no images, such as a new pair set.
    return json.dumps({**(stamp if source.path.is_file() else {}), "images": digest.hexdigest()})


def _has_room(copy: Path, size: int) -> bool:
    folder = copy if copy.is_dir() else copy.parent
    usage = shutil.disk_usage(folder)
    return is_writable(folder) and (usage.free > 1.05 * size or not usage.total)
