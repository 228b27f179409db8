"""What images are at this path? Every command asks here, so all of them get one answer."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.files import FolderImages, ListImages, LooseImages, UnlabelledImages
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES, is_image_name
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_READERS: dict[str, type[Images]] = {".rec": RecordIOImages}
"""The datasets that are one file, by suffix. Each reader is called with that file's path."""
_NOT_SOURCES = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive. Unpack it first",
    (".onnx", ".safetensors", ".pt", ".pth"): "a model, not images. Check the arguments' order",
    (".bin",): "a pair set. `oneflow-face pairs` converts those",
    (".idx",): "only an index. Give the .rec file beside it",
    IMAGE_SUFFIXES: "one image. Give the folder that holds a folder for each person",
}


@dataclass(frozen=True)
class Source:
    """What a path was found to be. Finding is quick, while opening may scan every image."""

    reader: type[Images]
    path: Path
    options: tuple[Any, ...] = ()

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def open(self, landmarks: Path | None = None) -> Images:
        images = self.reader(*(self.path, *self.options))
        if landmarks:
            if not isinstance(images, LooseImages):
                raise UserError(
                    f"--landmarks names images by path, and {images.path} is {images.kind}, which "
                    "has no paths. Use it with folders or a list."
                )
            images.add_landmarks(landmarks)
        return images


def open_images(path: str | Path, **options: Any) -> Images:
    """The images at `path`. The options are those of `find_source`."""
    return find_source(path, **options).open()


def find_source(
    path: str | Path,
    prefix: str = "part-",
    suffix_length: int | None = None,
    root: Path | None = None,
    labelled: bool = True,
    label_column: str | None = None,
) -> Source:
    """Tell parts, RecordIO, a folder per person and a list apart.

    A list's paths start at `root`, and its `label_column` is a heading or a number from 1.
    Unless they must be `labelled`, one image will do, and so will any folder with images in it.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a dataset's folder, a .rec file or a list.")
    if parts := parts_folder(path, prefix):
        if (rec := before_conversion(path)) != path:
            log.info("Reading the parts in %s. To read %s instead, give its path.", parts, rec)
        return Source(OFRecordImages, path, (prefix, suffix_length))
    if path.is_dir():
        if found := _recordio_in(path):
            return Source(RecordIOImages, found)
        return Source(FolderImages if labelled else UnlabelledImages, path)
    if reader := _READERS.get(path.suffix.lower()):
        return Source(reader, path)
    if is_image_name(path.name) and not labelled:
        return Source(UnlabelledImages, path)
    for suffixes, advice in _NOT_SOURCES.items():
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {advice}.")
    if re.fullmatch(re.escape(prefix) + "[0-9]+", path.name):
        raise UserError(f"{path} is one part. Give the folder that holds the parts.")
    return Source(ListImages, path, (root or path.parent, label_column, labelled))


def check_options(
    sources: Sequence[Source],
    root: Path | None,
    label_column: str | None = None,
    prefix: str = "part-",
) -> None:
    """Let no option of `find_source` that a user gave go unused in silence."""
    readers = {source.reader for source in sources}
    for flag, value in (("--root", root), ("--label-column", label_column)):
        if value and ListImages not in readers:
            raise UserError(f"{flag} is for a list of images, but no source is a list. Drop it.")
    if prefix != "part-" and OFRecordImages not in readers:
        log.warning(f"No source has parts named like {prefix}0, so --source-prefix is not used.")


def is_dataset(path: Path) -> bool:
    """Whether `path` is a folder or a packed dataset. Any other file might list pairs instead."""
    return path.is_dir() or path.suffix.lower() in _READERS


def before_conversion(folder: Path) -> Path:
    """The `train.rec` that a conversion into its own folder starts from, or else the folder."""
    return rec if (rec := folder / "train.rec").is_file() else folder


def _recordio_in(folder: Path) -> Path | None:
    if (rec := before_conversion(folder)) != folder:
        return rec
    recs = sorted(folder.glob("[!.]*.[rR][eE][cC]"))
    if len(recs) > 1:
        raise UserError(
            f"{folder} has both {recs[0].name} and {recs[1].name}. Name the one to use."
        )
    return recs[0] if recs else None
