"""What images are at this path? Every command asks here, so all of them get one answer."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.files import FolderImages, LooseImages, UnlabelledImages
from oneflow_face.data.datasets.images import Images, Reader
from oneflow_face.data.datasets.list_images import ListImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, flag
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES
from oneflow_face.errors import UserError

READERS: tuple[type[Reader], ...] = (
    OFRecordImages,
    RecordIOImages,
    UnlabelledImages,
    FolderImages,
)
"""The first that finds something at a path reads it. Any other file is a list."""

_NOT_SOURCES = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive. Unpack it first",
    (".onnx", ".safetensors", ".pt", ".pth"): "a model, not images. Check the arguments' order",
    (".bin",): "a pair set. `oneflow-face pairs` converts those",
    (".idx",): "only an index. Give the .rec file beside it",
    IMAGE_SUFFIXES: "one image. Give the folder that holds a folder for each person",
}
_PURPOSES = {
    "source_prefix": "OFRecord parts",
    "root": "a list of images",
    "label_column": "a list of images",
    "landmarks": "folders or a list, whose images have paths",
    "person_depth": "folders of people, or a list of their paths",
    "shared_names": "people with names",
    "unlisted": "a .rec file",
    "max_missing": "folders of people, a list or OFRecord parts",
}
"""What each option is for, if only some kinds of source take it."""


@dataclass(frozen=True)
class Source:
    """A path and the reader for it. Finding it is quick, while opening may scan every image."""

    reader: type[Reader]
    path: Path
    options: SourceOptions = DEFAULT_OPTIONS

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def sidecars(self) -> list[Path]:
        """The files beside `path` that change what is read, such as an `.idx`."""
        return [path for path in self.reader.sidecars(self.path) if path.is_file()]

    def open(self) -> Images:
        images = self.reader(self.path, self.options)
        if self.options.landmarks and isinstance(images, LooseImages):
            images.add_landmarks(Path(self.options.landmarks).expanduser())
        return images


def open_images(
    path: str | Path, options: SourceOptions = DEFAULT_OPTIONS, **changes: Any
) -> Images:
    """Open the images at `path`. `changes` replace fields of `options`."""
    return find_source(path, options, **changes).open()


def find_source(
    path: str | Path, options: SourceOptions = DEFAULT_OPTIONS, **changes: Any
) -> Source:
    """Tell which kind of source `path` is, without opening it."""
    path, options = Path(path).expanduser(), replace(options, **changes)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a dataset's folder, a .rec file or a list.")
    for reader in READERS:
        if found := reader.find(path, options):
            return Source(reader, found, options)
    for suffixes, advice in _NOT_SOURCES.items():
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {advice}.")
    if re.fullmatch(re.escape(options.source_prefix) + "[0-9]+", path.name):
        raise UserError(f"{path} is one part. Give the folder that holds the parts.")
    return Source(ListImages, path, options)


def check_options(
    sources: Sequence[Source], options: SourceOptions, *, also_used: Collection[str] = ()
) -> None:
    """Refuse an option that none of the sources takes, unless the command itself uses it."""
    used = {*also_used, *(name for each in sources for name in each.reader.takes(each.path))}
    for name in options.given():
        if name in _PURPOSES and name not in used:
            raise UserError(f"{flag(name)} is for {_PURPOSES[name]}, and no source is. Drop it.")


def is_dataset(path: Path) -> bool:
    """Tell whether `path` is a folder or a packed dataset. Any other file might list pairs."""
    return path.is_dir() or any(reader.find(path, DEFAULT_OPTIONS) for reader in READERS)
