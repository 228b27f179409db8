"""Check and normalise a source's images into one scratch file.

Files are read once, in their own order, and the broken ones are known before labels and splits
are settled. A journal, with a line of JSON for each block of images, lets an interrupted
conversion go on. Its first line says what was asked for. Images that came out of containers lie in
a scratch file already, so only those that change are written.
"""

import hashlib
import json
import logging
import zlib
from array import array
from collections.abc import Iterator
from importlib.metadata import version
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oneflow_face import __version__
from oneflow_face.data.datasets.containers import ContainerImages
from oneflow_face.data.datasets.files import LooseImages
from oneflow_face.data.datasets.images import Images, map_images
from oneflow_face.data.datasets.spans import OpenFile
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.images.decode import image_shape
from oneflow_face.data.images.normalise import encode, normalise
from oneflow_face.inference.detector import Detector, NoFaceError
from oneflow_face.prepare.convert.marks import Mark
from oneflow_face.system.console import progress
from oneflow_face.system.destination import create_folder

log = logging.getLogger(__name__)

_VERSION = 4
_BLOCK_ROWS = 256


class _Block(NamedTuple):
    stamp: str
    """A hash of the source images' stamps, each taken just before its image was read."""
    checksum: int
    """The CRC of the block's bytes in the scratch file, which makes a sync needless."""
    lengths: list[int]
    """The size of each image, or 0 for one that was left out."""
    reasons: list[str]
    marks: list[int]


class _Result(NamedTuple):
    image: bytes = b""
    reason: str = ""
    mark: Mark = Mark.NONE


class SpooledImages(ImagesView):
    """The source's readable images, as RGB at `size`.

    The work of an interrupted conversion is reused if its `request` was the same.
    """

    lengths: np.ndarray
    photo, load = Images.photo, Images.load  # These read the new bytes, and not the source's.

    def __init__(
        self, source: Images, size: int, scratch: Path, request: str, detector: Detector | None
    ) -> None:
        # Another release of a codec may give other bytes.
        codecs = [__version__, version("pillow"), version("simplejpeg")]
        codecs += [detector.digest] if detector else []
        header = _line([_VERSION, *codecs, request, str(source.path.resolve()), len(source), size])
        create_folder(scratch.parent)
        with scratch.open("a+b") as file, scratch.with_suffix(".jsonl").open("a+b") as journal:
            done = _recover(source, header, file, journal)
            for block, images in _normalise(source, size, done, detector):
                file.write(images)
                file.flush()
                journal.write(_line(block))
                journal.flush()
            journal.seek(len(header))
            self._read_journal(source, journal)
        self._file = OpenFile(scratch)

    def read(self, rows: np.ndarray) -> list[bytes]:
        if not _is_copied(self.source):
            return self._file.read_spans(self._starts[rows], self.lengths[rows])
        changed = self.marks[rows] != Mark.NONE
        own = iter(self._file.read_spans(self._starts[rows[changed]], self.lengths[rows[changed]]))
        kept = iter(super().read(rows[~changed]))
        return [next(own if is_changed else kept) for is_changed in changed.tolist()]

    def image(self, row: int) -> bytes:
        return self.read(np.array([row]))[0]

    def locate(self, row: int) -> str:
        return self.describe(row)

    def _read_journal(self, source: Images, journal: BinaryIO) -> None:
        lengths, reasons, marks = array("i"), [], array("B")
        for block in _blocks(journal):
            lengths.extend(block.lengths)
            reasons += block.reasons
            marks.extend(block.marks)
        intact = np.asarray(lengths) > 0
        super().__init__(source, np.flatnonzero(intact))
        self.marks = np.asarray(marks)[intact]
        """Each row's `Mark`."""
        where = map(source.describe, np.flatnonzero(~intact).tolist())
        left_out = list(map(Skipped, where, reasons))
        self.unreadable = list(compress(left_out, np.asarray(marks)[~intact] != Mark.NO_FACE))
        self.no_face = len(left_out) - len(self.unreadable)
        self.skipped = [*source.skipped, *left_out]
        self.lengths, self.landmarks = np.asarray(lengths)[intact], None
        written = _written(source, self.lengths, self.marks)
        self._starts = np.cumsum(written, dtype=np.int64) - written


class _StampedImages(ImagesView):
    """Notes each image's stamp before reading it, so that no later change goes unseen."""

    def __init__(self, source: Images) -> None:
        super().__init__(source)
        self.stamps: dict[int, bytes] = {}

    def image(self, row: int) -> bytes:
        self.stamps[row] = _stamp(self.source, row)
        return self.source.image(row)


def _normalise(
    source: Images, size: int, start: int, detector: Detector | None
) -> Iterator[tuple[_Block, bytes]]:
    def work(row: int, encoded: bytes) -> _Result:
        landmarks = source.landmarks_of(row)
        if detector and landmarks is None:
            try:
                face, count = detector.aligned(encoded, size)
            except NoFaceError as error:
                return _Result(reason=str(error), mark=Mark.NO_FACE)
            several = Mark.SEVERAL_FACES if count > 1 else Mark.NONE
            return _Result(encode(face), mark=Mark.RE_ENCODED | several)
        if (image := normalise(encoded, size, landmarks)) is encoded:
            return _Result(image)
        scaled = landmarks is None and image_shape(encoded) != (size, size)
        return _Result(image, mark=Mark.RE_ENCODED | (Mark.SCALED if scaled else Mark.NONE))

    stamped, rows = _StampedImages(source), range(start, len(source))
    outcomes = enumerate(map_images(stamped, rows, work, f"Reading {source.path}"), start)
    while batch := dict(islice(outcomes, _BLOCK_ROWS)):
        results = [
            _Result(reason=r.reason) if isinstance(r, Skipped) else r for r in batch.values()
        ]
        joined = b"".join(each.image for each in results if each.mark or not _is_copied(source))
        block = _Block(
            stamp=hashlib.sha256(b"".join(map(stamped.stamps.pop, batch))).hexdigest(),
            checksum=zlib.crc32(joined),
            lengths=[len(result.image) for result in results],
            reasons=[result.reason for result in results if not result.image],
            marks=[result.mark for result in results],
        )
        yield block, joined


def _recover(source: Images, header: bytes, file: BinaryIO, journal: BinaryIO) -> int:
    """Cut the scratch file and the journal back to the work that still holds. Return its rows."""
    journal.seek(0)
    found = journal.readline()
    intact = _intact_part(source, file, journal) if found == header else None
    if found and not intact:
        log.info("%s or the options have changed, so its conversion starts again.", source.path)
    rows, file_bytes, journal_bytes = intact or (0, 0, 0)
    journal.seek(journal_bytes)
    journal.truncate()
    file.seek(file_bytes)
    file.truncate()
    if intact:
        log.info("Going on after image %s of %s.", f"{rows:,}", source.path)
    else:
        journal.write(header)
    return rows


def _intact_part(source: Images, file: BinaryIO, journal: BinaryIO) -> tuple[int, int, int] | None:
    """Return where the intact blocks end: in rows, in the scratch file and in the journal.

    Return None if one of their source images has changed.
    """
    file.seek(0)
    ends = 0, 0, journal.tell()
    with progress("Checking the interrupted conversion", len(source)) as advance:
        for block in _blocks(journal):
            rows = range(ends[0], ends[0] + len(block.lengths))
            size = int(_written(source, block.lengths, block.marks).sum())
            if rows.stop > len(source) or zlib.crc32(file.read(size)) != block.checksum:
                break
            stamps = b"".join(_stamp(source, row) for row in rows)
            if hashlib.sha256(stamps).hexdigest() != block.stamp:
                return None
            ends = rows.stop, file.tell(), journal.tell()
            advance(len(rows))
    return ends


def _is_copied(source: Images) -> bool:
    return isinstance(source, ContainerImages) and source.contents.is_copied


def _written(source: Images, lengths: ArrayLike, marks: ArrayLike) -> np.ndarray:
    """Return how many bytes each image takes in the scratch file."""
    return np.where(marks, lengths, 0) if _is_copied(source) else np.asarray(lengths)


def _stamp(source: Images, row: int) -> bytes:
    """Return bytes that change whenever the image or its landmarks do."""
    if isinstance(source, ContainerImages):
        member = source.member(row)
        stamp = ascii((member, source.contents.stamps[source.contents.file_of(member)]))
    elif isinstance(source, LooseImages):
        try:
            facts = (file := source.file(row)).stat()
            stamp = ascii((file.absolute(), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
        except (OSError, ValueError):
            stamp = ascii(source.name(row))
    else:
        return hashlib.sha256(source.image(row)).digest()
    landmarks = source.landmarks_of(row)
    return stamp.encode() + (b"" if landmarks is None else landmarks.tobytes())


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _blocks(journal: BinaryIO) -> Iterator[_Block]:
    """Yield the journal's blocks, up to the first line that is incomplete."""
    while (line := journal.readline()).endswith(b"\n"):
        try:
            yield _Block._make(json.loads(line))
        except (ValueError, TypeError):
            return
