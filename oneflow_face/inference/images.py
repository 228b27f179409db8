"""Images to embed, by number: from a folder, a dataset, or a list in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from oneflow_face.data.datasets.dataset import open_dataset
from oneflow_face.data.datasets.ofrecord import as_source
from oneflow_face.data.datasets.parts import parts_folder, recordio_at
from oneflow_face.data.datasets.recordio import open_recordio
from oneflow_face.data.datasets.source import Source
from oneflow_face.data.formats.image_file import read_image_file
from oneflow_face.data.formats.image_folder import (
    IMAGE_SUFFIXES,
    is_hidden,
    is_image_name,
    natural_order,
)
from oneflow_face.data.images.decode import ImageError, decode_into, fit, pixels_of
from oneflow_face.errors import UserError

AnyImage = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


@dataclass(frozen=True)
class Images:
    count: int
    load: Callable[[int, np.ndarray], bool]
    """Fills a uint8 square with that image, and says whether it had to be resized."""
    name: Callable[[int], str]
    locate: Callable[[int], str]
    """Where the image is, for a message."""


def open_images(source: Path) -> Images:
    """A dataset, a folder with images at any depth, or one image."""
    source = source.expanduser()
    if is_image_name(source.name) and source.is_file():
        return _files(source.parent, [source.name])
    if rec := recordio_at(source):
        return _dataset(open_recordio(rec))
    if source.is_file():
        raise UserError(f"{source} is no image and no .rec. Give a folder of images, or a dataset.")
    if not source.is_dir() or parts_folder(source):
        return _dataset(as_source(source, open_dataset(source)))
    names = [path.relative_to(source).as_posix() for path in _walk(source, ())]
    if not names:
        raise UserError(
            f"{source} holds no parts and no {', '.join(sorted(IMAGE_SUFFIXES))} files. "
            "Give a folder of images, or the folder that `oneflow-face convert` wrote."
        )
    return _files(source, names)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Image files in natural order. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if real in above:
        return
    for name in natural_order(path.name for path in folder.iterdir()):
        path = folder / name
        if is_hidden(name):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif is_image_name(name):
            yield path


def _files(folder: Path, names: list[str]) -> Images:
    return Images(
        len(names),
        lambda index, out: _load(folder / names[index], out),
        names.__getitem__,
        lambda index: str(folder / names[index]),
    )


def _dataset(dataset: Source) -> Images:
    classes = dataset.names or {}

    def name(index: int) -> str:
        label = int(dataset.labels[index])
        return f"{classes.get(label, label)}/{index}"

    return Images(
        len(dataset),
        lambda index, out: decode_into(dataset.image(index), out),
        name,
        dataset.locate,
    )


def listed_images(images: Sequence[AnyImage] | np.ndarray) -> Images:
    def locate(index: int) -> str:
        image = images[index]
        return str(image) if isinstance(image, str | os.PathLike) else f"image {index}"

    return Images(len(images), lambda index, out: _load(images[index], out), str, locate)


def _load(image: AnyImage, out: np.ndarray) -> bool:
    if isinstance(image, str | os.PathLike):
        image = read_image_file(Path(image).expanduser())
    if isinstance(image, bytes):
        return decode_into(image, out)
    if isinstance(image, Image.Image):
        image = pixels_of(image)
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise ImageError(f"it is {pixels.dtype} {pixels.shape}, not uint8 RGB (height, width, 3)")
    out[...] = fit(pixels, len(out))
    return pixels.shape != out.shape
