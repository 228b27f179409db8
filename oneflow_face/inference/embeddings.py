"""Embeddings for a user to keep: in memory, or as a `.npy` with a list of names."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from oneflow_face.data.datasets.images import Images, warn_of_scaling
from oneflow_face.data.datasets.missing import check_readable
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import DetectedImages, NoFaceError, detection_counts
from oneflow_face.inference.embed import EmbeddedBatch, embed_batches, finite, unit
from oneflow_face.inference.model import Model
from oneflow_face.system import atomic
from oneflow_face.system.console import progress
from oneflow_face.system.destination import check_destination

log = logging.getLogger(__name__)

_MOST_NAMED = 100


@dataclass(frozen=True)
class EmbedOptions:
    mirror: bool = False
    """Add the embedding of the mirror image, as verification does."""
    normalise: bool = False
    batch_size: int = 64
    max_bad_images: int | None = 0
    """How many unreadable images may be named and left out. With None, `max_missing` decides."""
    leave_out_faceless: bool = True
    """Name and leave out any number of photos in which a detector finds no face."""
    whole_images: bool = False
    """Shrink large photos whole, where there is no detector."""
    max_missing: float = DEFAULT_OPTIONS.max_missing

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"batch_size is {self.batch_size}. Give 1 or more.")


def embed_images(
    model: Model, images: Images, options: EmbedOptions
) -> tuple[np.ndarray, list[int]]:
    """Return float32 embeddings (rows, width), and the rows that were not left out."""
    embeddings = np.empty((len(images), model.embedding_size), np.float32)
    rows: list[int] = []
    for batch in _batches(model, images, options):
        embeddings[len(rows) :][: len(batch.rows)] = _combine_views(batch, options)
        rows += batch.rows
    detection_counts(images)
    return embeddings[: len(rows)], rows


def check_embeddings_path(out: Path, *, inputs: Sequence[Path], overwrite: bool) -> Path:
    """Refuse a name whose array or list of names may not be written."""
    if out.suffix != ".npy":
        raise UserError(f"{out} does not end in .npy. Give a name such as embeddings.npy.")
    check_destination(_names_path(out), inputs=inputs, overwrite=overwrite)
    return check_destination(out, inputs=inputs, overwrite=overwrite)


def _names_path(out: Path) -> Path:
    return out.with_suffix(".names.txt")


def save_embeddings(
    model: Model, images: Images, out: Path, options: EmbedOptions
) -> dict[str, Any]:
    """Write `out`, and each row's name as a line of `<out>.names.txt`, in constant memory."""
    names_path = _names_path(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic.replacing(out) as array_temporary,
        atomic.replacing(names_path) as names_temporary,
        atomic.writing_to(out),  # It is by far the larger.
        array_temporary.open("wb") as array_file,
        names_temporary.open("wb") as names_file,
    ):
        rows, resized = _write(model, images, options, array_file, names_file)
    warn_of_scaling(resized, model.image_size)
    return {
        "path": str(out),
        "names": str(names_path),
        "images": rows,
        "embedding_size": model.embedding_size,
        "left_out": len(images.skipped) + len(images) - rows,
        "resized": resized,
        **detection_counts(images),
    }


def _batches(model: Model, images: Images, options: EmbedOptions) -> Iterator[EmbeddedBatch]:
    reading = SourceOptions(whole_images=options.whole_images, max_missing=options.max_missing)
    if not isinstance(images, DetectedImages):
        check_cropped(images, model.image_size, reading)
    _name_skipped(images)
    unreadable, limit = list[Skipped](), options.max_bad_images

    def leave_out(row: int, error: Exception) -> None:
        fault = f"{images.describe(row)}: {error}"
        if isinstance(error, NoFaceError):
            if not options.leave_out_faceless:
                raise UserError(f"{fault}. Leave it out, or give a photo that shows the face.")
        elif limit == 0:
            raise UserError(f"{fault}. Mend it, or leave it out.")
        elif len(unreadable) == limit:
            raise UserError(
                f"{fault}. That makes more than {limit} unreadable images. "
                "Mend them, or raise --max-bad-images."
            )
        else:
            unreadable.append(Skipped(images.describe(row), str(error)))
        log.warning("%s. It is left out.", fault)

    yield from embed_batches(
        model.embed,
        images.load,
        rows=range(len(images)),
        image_size=model.image_size,
        batch_size=options.batch_size,
        mirror=options.mirror,
        leave_out=leave_out,
        threads=images.load_threads,
    )
    if limit is None and len(unreadable) < len(images):  # No share would allow all of them.
        check_readable(unreadable, len(images), images.path, reading)


def _name_skipped(images: Images) -> None:
    """Log the files that the source gave no row. They do not count against `max_bad_images`."""
    for where, reason in islice(images.skipped, _MOST_NAMED):
        log.warning("%s: %s. It is left out.", where, reason)
    if (more := len(images.skipped) - _MOST_NAMED) > 0:
        log.warning(f"So are {more:,} more.")


def _combine_views(batch: EmbeddedBatch, options: EmbedOptions) -> np.ndarray:
    embeddings = finite(np.sum(batch.views, axis=0))
    if not embeddings.any():
        raise UserError("the model gives only zeros. Check its weights.")
    return unit(embeddings).astype(np.float32) if options.normalise else embeddings


def _write(
    model: Model, images: Images, options: EmbedOptions, array_file: BinaryIO, names_file: BinaryIO
) -> tuple[int, int]:
    rows = resized = 0
    _write_header(array_file, rows, model.embedding_size)
    with progress("Embedding", len(images)) as advance:
        for batch in _batches(model, images, options):
            array_file.write(_combine_views(batch, options).astype("<f4").tobytes())
            names_file.writelines(_line(images.name(row)) for row in batch.rows)
            rows += len(batch.rows)
            resized += batch.resized
            advance(len(batch.rows))
    if not rows:
        fault = "shows a face" if detection_counts(images).get("no_face") else "can be read"
        raise UserError(f"none of the {len(images)} images {fault}. Check the source.")
    _write_header(array_file, rows, model.embedding_size)
    return rows, resized


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """Write the .npy header. It is 128 bytes for any count of rows, so it can be rewritten."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


def _line(name: str) -> bytes:
    """Encode a name as one line, since a line break in it would shift the rows after it."""
    return "\\n".join(name.splitlines()).encode("utf-8", "backslashreplace") + b"\n"
