"""Embed many images batch by batch, into memory or into a `.npy` with a list of names."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from oneflow_face.data.images.decode import ImageError
from oneflow_face.errors import UserError
from oneflow_face.inference.destination import prepare
from oneflow_face.inference.features import unit
from oneflow_face.inference.images import Images
from oneflow_face.inference.model import Model
from oneflow_face.system import atomic
from oneflow_face.system.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedOptions:
    mirror: bool = False
    """Add the embedding of the mirror image, as verification does."""
    normalise: bool = False
    batch_size: int = 64
    max_bad_images: int = 0
    """Unreadable images that are named and left out before the work stops."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"batch_size is {self.batch_size}. Give 1 or more.")


@dataclass(frozen=True)
class Embedded:
    """One batch."""

    indices: list[int]
    embeddings: np.ndarray
    resized: int


def embed_batches(model: Model, images: Images, options: EmbedOptions) -> Iterator[Embedded]:
    """The readable images in order. One thread decodes the next batch meanwhile."""
    size, step = model.image_size, options.batch_size
    left_out = 0

    def load(start: int) -> tuple[list[int], np.ndarray, int]:
        nonlocal left_out
        wanted = range(start, min(start + step, images.count))
        pixels = np.empty((len(wanted), size, size, 3), np.uint8)
        indices: list[int] = []
        resized = 0
        for index in wanted:
            try:
                resized += images.load(index, pixels[len(indices)])
                indices.append(index)
            except (ImageError, OSError) as error:
                left_out += 1
                _leave_out(f"{images.locate(index)}: {error}", left_out, options.max_bad_images)
        return indices, pixels[: len(indices)], resized

    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(load, 0)
        for start in range(0, images.count, step):
            indices, pixels, resized = coming.result()
            coming = loader.submit(load, start + step)
            if indices:
                yield Embedded(indices, _embed(model, pixels, options), resized)


def _leave_out(fault: str, count: int, limit: int) -> None:
    if count <= limit:
        log.warning("%s. It is left out.", fault)
    elif limit:
        raise UserError(
            f"{fault}. That makes more than {limit} unreadable images. "
            "Mend them, or raise --max-bad-images."
        )
    else:
        raise UserError(f"{fault}. Mend it, or leave it out.")


def _embed(model: Model, pixels: np.ndarray, options: EmbedOptions) -> np.ndarray:
    embeddings = model.embed(pixels)
    if options.mirror:
        embeddings = embeddings + model.embed(pixels[:, :, ::-1].copy())
    if not np.isfinite(embeddings).all():
        raise UserError(
            "the model gives NaN or infinity. Use a checkpoint from before it diverged."
        )
    return unit(embeddings, np.float32) if options.normalise else embeddings


def save_embeddings(
    open_model: Callable[[], Model],
    images: Images,
    out: Path,
    options: EmbedOptions,
    *,
    overwrite: bool,
) -> dict[str, Any]:
    """Write `out`, and each row's name as a line of `<out>.names.txt`, in constant memory."""
    if out.suffix != ".npy":
        raise UserError(f"{out} does not end in .npy. Give a name such as embeddings.npy.")
    names_path = out.with_suffix(".names.txt")
    prepare(out, overwrite=overwrite)
    prepare(names_path, overwrite=overwrite)
    model = open_model()
    with (
        atomic.replacing(out) as array_temporary,
        atomic.replacing(names_path) as names_temporary,
        array_temporary.open("wb") as array_file,
        names_temporary.open("wb") as names_file,
    ):
        rows, resized = _write(model, images, options, array_file, names_file)
    if resized:
        log.warning(
            f"{resized:,} images were scaled to fit {model.image_size}x{model.image_size}. "
            "Faces should be cropped and aligned as the training images were."
        )
    return {
        "path": str(out),
        "names": str(names_path),
        "images": rows,
        "embedding_size": model.embedding_size,
        "left_out": images.count - rows,
        "resized": resized,
    }


def _write(
    model: Model, images: Images, options: EmbedOptions, array_file: BinaryIO, names_file: BinaryIO
) -> tuple[int, int]:
    rows = resized = 0
    _write_header(array_file, rows, model.embedding_size)
    with progress("Embedding", images.count) as advance:
        for batch in embed_batches(model, images, options):
            array_file.write(batch.embeddings.astype("<f4").tobytes())
            names_file.writelines(_line(images.name(index)) for index in batch.indices)
            rows += len(batch.indices)
            resized += batch.resized
            advance(len(batch.indices))
    if not rows:
        raise UserError(f"none of the {images.count} images can be read. Check the source.")
    _write_header(array_file, rows, model.embedding_size)
    return rows, resized


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """Its padding makes it 128 bytes for any count of rows, so it can be written again."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


def _line(name: str) -> bytes:
    """A line break in a name must not shift the rows after it."""
    return "\\n".join(name.splitlines()).encode("utf-8", "backslashreplace") + b"\n"
