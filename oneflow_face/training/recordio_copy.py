"""Training from a RecordIO folder: it is converted once, and its parts are found again later."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from oneflow_face.data.datasets.parts import parts_folder
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.system import atomic
from oneflow_face.system.cache import cache_path, is_writable
from oneflow_face.system.lock import locked

log = logging.getLogger(__name__)

_STAMP = "source.json"


def converted(rec: Path) -> Path:
    """The dataset made from `rec`. One process converts, while the others wait for it."""
    if not (copy := _current_copy(rec)):
        with locked(rec.parent, lambda: log.info("Waiting for the conversion of %s.", rec)):
            copy = _current_copy(rec) or _make_copy(rec)
    log.info("Reading %s from its converted copy, %s.", rec, copy)
    return copy


def _current_copy(rec: Path) -> Path | None:
    for copy in (_beside(rec), _in_cache(rec)):
        with suppress(OSError):
            if (copy / _STAMP).read_bytes() == _stamp(rec).encode() and parts_folder(copy):
                return copy
    return None


def _make_copy(rec: Path) -> Path:
    stamp, copy = _stamp(rec), _beside(rec)
    if not _has_room(copy if copy.is_dir() else rec.parent, rec):
        copy = _in_cache(rec)
    log.info("Converting %s, once.", rec)
    atomic.remove(copy / _STAMP)
    convert([rec], copy, overwrite=True)
    atomic.write_text(copy / _STAMP, stamp)
    return copy


def _stamp(rec: Path) -> str:
    facts = rec.stat()
    return json.dumps({"version": 1, "size": facts.st_size, "mtime_ns": facts.st_mtime_ns})


def _has_room(folder: Path, rec: Path) -> bool:
    usage = shutil.disk_usage(folder)
    return is_writable(folder) and (usage.free > 1.05 * rec.stat().st_size or not usage.total)


def _beside(rec: Path) -> Path:
    return rec.with_name(f"{rec.name}.parts")


def _in_cache(rec: Path) -> Path:
    return cache_path("datasets", rec.resolve())
