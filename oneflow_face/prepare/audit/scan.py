"""Embed every image into the store, except those whose files are unchanged since the last audit."""

import math

import numpy as np
from PIL import Image

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.decode import image_shape
from oneflow_face.data.images.file import ImageError
from oneflow_face.distributed.context import RankContext
from oneflow_face.inference.detector import DetectedImages, NoFaceError
from oneflow_face.inference.embed import embed_batches, finite, unit
from oneflow_face.inference.model import Model
from oneflow_face.prepare.audit.checksums import file_hash, short_hash
from oneflow_face.prepare.audit.store import (
    FREQUENCIES,
    NO_FACE,
    RECORD,
    SEVERAL_FACES,
    SIGNATURE_SIDE,
    UNREADABLE,
    USABLE,
    Store,
)
from oneflow_face.system.console import progress

NO_MODEL = Model(112, 0, lambda images: np.empty((len(images), 0), np.float32))

_BLOCK_ROWS = 1024
_GREY_SIDE = 28
_DCT = np.cos(
    np.pi * np.arange(SIGNATURE_SIDE)[:, None] * (np.arange(_GREY_SIDE) + 0.5) / _GREY_SIDE
)


def scan(images: Images, store: Store, model: Model, batch_size: int, context: RankContext) -> int:
    """Bring this rank's blocks up to date, and return how many images were embedded."""
    scanned = 0
    with progress(f"Scanning {images.path}", len(store)) as advance:
        for start in range(context.rank * _BLOCK_ROWS, len(store), context.size * _BLOCK_ROWS):
            block = slice(start, min(start + _BLOCK_ROWS, len(store)))
            scanned += _scan_block(images, store, block, model, batch_size, context)
            advance((block.stop - block.start) * context.size)
            context.beat()
    return scanned


def signature(pixels: np.ndarray) -> np.ndarray:
    """Return the picture's low DCT coefficients as int8. Resizing and re-encoding hardly move them.

    Each coefficient is scaled by its frequency, or else the shading that all faces share would
    drown what tells pictures apart. A picture of one colour gives zeros.
    """
    grey = Image.fromarray(pixels).convert("L").resize((_GREY_SIDE,) * 2, Image.Resampling.BOX)
    waves = _DCT @ np.asarray(grey) @ _DCT.T * FREQUENCIES
    return np.rint(waves.ravel() * (127 / max(abs(waves).max(), 1))).astype(np.int8)


def probes(model: Model) -> np.ndarray:
    """Embed two fixed, colourful pictures, by which the cache recognises the model."""
    y, x = np.mgrid[: model.image_size, : model.image_size] / model.image_size
    waves = [np.sin(k * x * 3 + (7 - k) * y * y * 4) for k in range(1, 7)]
    pictures = np.stack([np.dstack(waves[:3]), np.dstack(waves[3:])])
    return unit(finite(model.embed((127.5 + 127 * pictures).astype(np.uint8))))


def scanned_hash(images: Images, store: Store, row: int) -> int:
    """Return the `file_hash` that a row had when it was scanned, which may be hours ago."""
    if images.landmarks_of(row) is not None:  # Its stamp covers the landmarks too.
        return file_hash(images, row)
    return int(store.records["stamp"][store.places[row]])


def _scan_block(
    images: Images, store: Store, block: slice, model: Model, batch_size: int, context: RankContext
) -> int:
    rows, records = store.rows[block].tolist(), store.records[block].copy()
    stamps, lengths = np.array([_stamp(images, row) for row in rows], np.uint64).T
    # What could not be read is tried again, as a codec may have been installed since.
    stale = (records["stamp"] != stamps) | ~np.isin(
        records["state"], (USABLE, NO_FACE, SEVERAL_FACES)
    )
    if not stale.any():
        return 0
    signatures, embeddings = store.signatures[block].copy(), store.embeddings[block].copy()
    if records["state"][stale].any():
        # An interruption must not leave an old record with a new embedding.
        records[stale] = np.zeros((), RECORD)
        store.write(block.start, records=records)
    signatures[stale] = embeddings[stale] = 0

    def load(at: int, out: np.ndarray) -> None:
        images.load(rows[at], out)
        signatures[at] = signature(out)
        area = math.prod(image_shape(images.image(rows[at])))
        several = isinstance(images, DetectedImages) and rows[at] in images.several_faces
        state = SEVERAL_FACES if several else USABLE
        records[at] = stamps[at], short_hash(out.tobytes()), area, lengths[at], state

    def leave_out(at: int, error: Exception) -> None:
        state = NO_FACE if isinstance(error, NoFaceError) else UNREADABLE
        records[at] = stamps[at], 0, 0, lengths[at], state

    wanted = np.flatnonzero(stale).tolist()
    for batch in embed_batches(
        model.embed,
        load,
        wanted,
        model.image_size,
        batch_size,
        leave_out=leave_out,
        threads=images.load_threads,
    ):
        embeddings[batch.rows] = unit(finite(batch.views[0]))
        context.beat()
    store.write(block.start, signatures=signatures, embeddings=embeddings, records=records)
    return len(wanted)


def _stamp(images: Images, row: int) -> tuple[int, int]:
    """Return a hash of the image's file and landmarks, and the file's length."""
    try:
        encoded = images.image(row)
    except ImageError:
        return 0, 0
    landmarks = images.landmarks_of(row)
    points = b"" if landmarks is None else landmarks.tobytes()
    return short_hash(encoded + points), len(encoded)
