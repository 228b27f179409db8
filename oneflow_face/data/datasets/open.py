"""What images are at this path? Every command asks here, so all of them get one answer."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.containers import (
    ArchiveImages,
    ContainerImages,
    ParquetImages,
    WebDatasetImages,
)
from oneflow_face.data.datasets.fetch import local_source, with_local_files
from oneflow_face.data.datasets.files import FolderImages, ImageFiles, UnlabelledImages
from oneflow_face.data.datasets.images import Images, Reader
from oneflow_face.data.datasets.list_images import ListImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, flag
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.containers import series
from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES
from oneflow_face.data.formats.unsupported import refuse_unsupported
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

READERS: tuple[type[Reader], ...] = (
    OFRecordImages,
    RecordIOImages,
    ParquetImages,
    WebDatasetImages,
    ArchiveImages,
    UnlabelledImages,
    FolderImages,
)
"""The first that finds something at a path reads it. Any other file is a list."""

_OTHER_PACKING = (".gz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".z01")
_MODELS = (".onnx", ".safetensors", ".pt", ".pth", ".pth.tar")
_NOT_SOURCES = {
    _OTHER_PACKING: "packed, but is no whole .zip or .tar. Unpack it first",
    _MODELS: "a model, not images. Check the arguments' order",
    (".bin",): "a pair set. `oneflow-face pairs` converts those",
    (".idx",): "only an index. Give the .rec file beside it",
    IMAGE_SUFFIXES: "one image. Give the folder that holds a folder for each person",
}
_PURPOSES = {
    "source_prefix": "OFRecord parts",
    "root": "a list of images",
    "label_column": "a list of images, Parquet or WebDataset",
    "landmarks": "folders, a list or containers, whose images have paths",
    "person_depth": "folders or archives of people, or a list of their paths",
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

    @property
    def has_a_folder_per_person(self) -> bool:
        return self.reader in (FolderImages, ArchiveImages)

    def open(self, **changes: Any) -> Images:
        """Open the images. `changes` replace fields of `options`."""
        images = self.reader(self.path, replace(self.options, **changes))
        if self.options.landmarks and isinstance(images, ImageFiles):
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
    """Tell which kind of source `path` is, without opening it. One at a URL is fetched."""
    options = replace(options, **changes)
    options = replace(options, **with_local_files(options))
    path = local_source(path, options)
    if not series.is_present(path):
        raise UserError(
            f"{path} does not exist. Give a dataset's folder, its shards, an archive, a .rec file "
            "or a list."
        )
    for reader in READERS:
        if found := reader.find(path, options):
            return Source(reader, found, options)
    refuse_unsupported(path, [path.name])
    for suffixes, advice in _NOT_SOURCES.items():
        if path.name.lower().endswith(suffixes):
            raise UserError(f"{path} is {advice}.")
    if re.fullmatch(re.escape(options.source_prefix) + "[0-9]+", path.name):
        raise UserError(f"{path} is one part. Give the folder that holds the parts.")
    return Source(ListImages, path, options)


def join_shards(sources: Sequence[Source]) -> list[Source]:
    """Make one source of the files that a shell made of `faces-{0000..0099}.tar` or `*.tar`.

    As sources of their own, each would have its own people under the same labels.
    """
    files = [
        each for each in sources if issubclass(each.reader, ContainerImages) and each.path.is_file()
    ]
    are_shards = not any(each.has_a_folder_per_person for each in files)
    series.check_one_split((each.path for each in files), are_shards=are_shards)
    groups = defaultdict(list)
    for source in sources:
        groups[series.series_of(source.path) if source in files else source.path].append(source)
    joined = []
    for first, *others in groups.values():
        paths = [each.path for each in (first, *others)]
        if others and series.are_pieces(paths):
            # A shell's `*` matches only what is there, so the range would hide a lost end.
            series.check_complete(first.folder, paths, are_shards=are_shards)
            pattern = series.pattern_for(paths)
            log.info("The %d files %s are one source.", len(paths), pattern)
            joined.append(find_source(pattern, first.options))
        else:
            joined += [first, *others]
    folders: dict[tuple[Path, str], Path] = {}
    for source in joined:
        if source in files and not (source.has_a_folder_per_person or source.options.shared_names):
            other = folders.setdefault((source.folder, source.reader.kind), source.path)
            if other != source.path:
                wildcard = shlex.quote(str(source.folder / f"*{series.suffix_of(source.path)}"))
                raise UserError(
                    f"{other} and {source.path.name} may be shards of one dataset, or of two. "
                    f"For one, give a pattern in quotes, such as {wildcard}. For two, add "
                    "--shared-names apart, or merge to match their people by name."
                )
    return joined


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
