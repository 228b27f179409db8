"""Writing rows of the catalogue as OFRecord parts, with the index that training will use."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.index import make_index, write_index
from oneflow_face.data.formats.dataset_folder import SUCCESS
from oneflow_face.data.formats.ofrecord.frame import frame_samples
from oneflow_face.prepare.convert.catalogue import Catalogue
from oneflow_face.system.progress import Advance, progress

log = logging.getLogger(__name__)

_PART_BYTES = 512 << 20
_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 8192
_PIECES_PER_CALL = os.sysconf("SC_IOV_MAX")


def write_parts(
    folder: Path,
    catalogue: Catalogue,
    rows: np.ndarray,
    labels: np.ndarray,
    num_parts: int | None = None,
    suffix_length: int = 5,
) -> int:
    """Write `rows` in their order, with one label each, and return the number of parts."""
    lengths = catalogue.lengths[rows]
    count = num_parts or -(-int(lengths.sum(dtype=np.int64)) // _PART_BYTES)
    if count > len(rows):
        # OneFlow's own reader cannot take an empty part.
        log.warning("There are only %d images, so that is the number of parts.", len(rows))
        count = len(rows)
    folder.mkdir()
    parts = [folder / f"part-{number:0{suffix_length}}" for number in range(count)]
    bounds = np.arange(count + 1) * len(rows) // count
    offsets = np.empty(len(rows), np.int64)
    with progress(f"Writing {folder.name}", len(rows)) as advance:
        for part, share in zip(parts, map(slice, bounds, bounds[1:]), strict=True):
            _write_part(part, catalogue, rows[share], labels[share], offsets[share], advance)
    write_index(parts, make_index(parts, offsets, lengths, labels, np.diff(bounds).tolist()))
    (folder / SUCCESS).touch()
    return count


def chunks(catalogue: Catalogue, rows: np.ndarray) -> Iterator[slice]:
    """Cut `rows` into runs whose images take a few megabytes together."""
    start = 0
    while start < len(rows):
        ends = np.cumsum(catalogue.lengths[rows[start : start + _CHUNK_ROWS]], dtype=np.int64)
        stop = start + max(1, int(np.searchsorted(ends, _CHUNK_BYTES)))
        yield slice(start, stop)
        start = stop


def _write_part(
    path: Path,
    catalogue: Catalogue,
    rows: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    advance: Advance,
) -> None:
    """Fill in `offsets`. One chunk is written while the next is read."""
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as writer:
        size, writing = 0, writer.submit(_write_pieces, file.fileno(), [])
        for chunk in chunks(catalogue, rows):
            pieces, starts = frame_samples(catalogue.read(rows[chunk]), labels[chunk])
            size += writing.result()
            offsets[chunk] = size + starts
            writing = writer.submit(_write_pieces, file.fileno(), pieces)
            advance(len(starts))
        writing.result()
        os.fsync(file.fileno())


def _write_pieces(descriptor: int, pieces: list[bytes]) -> int:
    """Write without joining, which would copy every image once more. Returns the byte count."""
    total = 0
    for start in range(0, len(pieces), _PIECES_PER_CALL):
        group = pieces[start : start + _PIECES_PER_CALL]
        size, written = sum(map(len, group)), os.writev(descriptor, group)
        while written < size:  # A full disk gives a short write first, and its error next.
            written += os.write(descriptor, b"".join(group)[written:])
        total += size
    return total
