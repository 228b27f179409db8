"""The index: each image's offset, length and label, cached in a file that ranks share by mapping.

docs/formats.md describes the file.
"""

import hashlib
import json
import logging
import mmap
import os
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.ofrecord.samples import scan_part
from oneflow_face.system import atomic
from oneflow_face.system.cache import cache_path, is_writable
from oneflow_face.system.console import progress
from oneflow_face.system.destination import create_file, restrict
from oneflow_face.system.lock import locked

log = logging.getLogger(__name__)

_MAGIC = b"oneflow-face index 1\n"
_COLUMNS = ("<i8", "<i4", "<i4")
_SAMPLED_IMAGES = 64


@dataclass(frozen=True)
class Index:
    """One row per image, in the order of the parts."""

    offsets: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    counts: Sequence[int]
    """Images in each part."""
    fingerprint: str


def open_index(parts: Sequence[Path]) -> Index:
    """Map the cached index, building it first if it is absent, stale or damaged."""
    beside, cached = _beside(parts), _in_cache(parts)
    stamps = part_stamps(parts)
    for path in (beside, cached):
        with suppress(OSError):  # The parts may have been closed to others since.
            restrict(path, like=parts)
    if index := _load(beside, stamps) or _load(cached, stamps):
        return index
    with locked(parts[0].parent):
        if index := _load(beside, stamps) or _load(cached, stamps):
            return index
        index = _build(parts)
        for path in (beside, cached) if is_writable(beside.parent) else (cached,):
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                _save(path, index, parts, stamps)
                return _load(path, stamps) or index
    log.warning("Cannot write %s, so the index is built anew at each start.", cached)
    return index


def write_index(parts: Sequence[Path], index: Index) -> None:
    """Save the index of parts that have just been written."""
    _save(_beside(parts), index, parts, part_stamps(parts))


def make_index(
    parts: Sequence[Path],
    offsets: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    counts: Sequence[int],
) -> Index:
    """Make an index, whose fingerprint hashes all lengths and labels and a sample of images."""
    digest = hashlib.sha256(lengths.data)
    digest.update(labels.data)
    ends = np.cumsum(counts)
    for row in range(0, len(labels), len(labels) // _SAMPLED_IMAGES + 1):
        with parts[int(np.searchsorted(ends, row, side="right"))].open("rb") as part:
            digest.update(os.pread(part.fileno(), lengths[row], offsets[row]))
    return Index(offsets, lengths, labels, counts, digest.hexdigest()[:32])


def part_stamps(parts: Sequence[Path]) -> list[list[str | int]]:
    """Return each part's name, size and modification time."""
    return [[part.name, (stat := part.stat()).st_size, stat.st_mtime_ns] for part in parts]


def _build(parts: Sequence[Path]) -> Index:
    # Arrays grow in place, so the index is never held twice.
    columns, counts = [array(code) for code in "qii"], []
    with progress(f"Indexing {parts[0].parent}", len(parts)) as advance:
        for part in parts:
            before = len(columns[0])
            for samples in scan_part(part):
                for column, values in zip(columns, samples, strict=True):
                    column.frombytes(values.tobytes())
            counts.append(len(columns[0]) - before)
            advance(1)
    offsets, lengths, labels = map(np.asarray, columns)
    return make_index(parts, offsets, lengths, labels, counts)


def _save(path: Path, index: Index, parts: Sequence[Path], stamps: list[list[str | int]]) -> None:
    facts = {"parts": stamps, "counts": index.counts, "fingerprint": index.fingerprint}
    header = _MAGIC + json.dumps(facts).encode()
    header += b" " * (-(len(header) + 1) % 8) + b"\n"
    columns = zip((index.offsets, index.lengths, index.labels), _COLUMNS, strict=True)
    checksum = 0
    # The checksum stands in for a sync: a torn index is rebuilt.
    with atomic.replacing(path, durable=False) as temporary:
        create_file(temporary, like=parts)
        with temporary.open("wb") as file:
            for piece in (memoryview(header), *(np.asarray(c, kind).data for c, kind in columns)):
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.write(checksum.to_bytes(4, "little"))


def _load(path: Path, stamps: list[list[str | int]]) -> Index | None:
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if data.read(len(_MAGIC)) != _MAGIC:
            return None
        facts = json.loads(data.readline())
        if facts["parts"] != stamps:
            return None
        if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
            return None
        rows, start = sum(facts["counts"]), data.tell()
        offsets, lengths, labels = (
            np.frombuffer(data, kind, rows, start + before * rows)
            for kind, before in zip(_COLUMNS, (0, 8, 12), strict=True)
        )
        return Index(offsets, lengths, labels, facts["counts"], facts["fingerprint"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _beside(parts: Sequence[Path]) -> Path:
    return parts[0].with_name(f".{parts[0].name}.index")


def _in_cache(parts: Sequence[Path]) -> Path:
    return cache_path("indexes", parts[0].parent.resolve() / parts[0].name).with_suffix(".index")
