"""WebDataset shards, Parquet files, and zip and tar archives of people's folders, as sources."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.container_files import ContainerFiles, Pass, is_zip
from oneflow_face.data.datasets.files import ImageFiles, hashes_of, label_scan, walk_files
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, UndecidedError
from oneflow_face.data.datasets.people import name_key, number_people
from oneflow_face.data.formats.containers import series
from oneflow_face.data.formats.containers.archive_folders import ArchiveFolders
from oneflow_face.data.formats.containers.parquet import parquet_rows, read_layout
from oneflow_face.data.formats.containers.tar import tar_members
from oneflow_face.data.formats.containers.webdataset import (
    CLASS_SUFFIX,
    is_webdataset,
    shard_samples,
)
from oneflow_face.data.formats.containers.zip import zip_members
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_source_names
from oneflow_face.data.formats.image_folder import is_hidden, is_image_name
from oneflow_face.data.formats.lists.label_numbers import number_labels
from oneflow_face.data.formats.unsupported import refuse_unsupported
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_PICTURES_BESIDE_SHARDS = 10
"""A published set may bring this many pictures for its description."""


class ContainerImages(ImageFiles):
    """Image files that lie in containers. `path` is a container, a folder of them, or a pattern."""

    are_shards = True
    """Whether the files are pieces of one table of labelled samples."""
    contents: ContainerFiles

    @classmethod
    def reads(cls, file: Path, options: SourceOptions) -> bool:
        """Tell whether a source's first container is of this kind."""
        raise NotImplementedError

    @classmethod
    def find(cls, path: Path, options: SourceOptions) -> Path | None:
        if not (files := series.chosen_containers(path)):
            return None
        if path.is_dir():
            loose = _count_loose_images(path, in_folders=options.labelled)
            are_shards = cls.are_shards and series.numbering(files[0])
            if loose > (_PICTURES_BESIDE_SHARDS if are_shards else 0):
                return None
        return path if cls.reads(files[0], options) else None

    @classmethod
    def sidecars(cls, path: Path) -> list[Path]:
        files = [file for file in series.chosen_containers(path) if file != path]
        folder = path if path.is_dir() else path.parent
        return [*files, folder / NAME_MAP] if cls.are_shards else files

    @property
    def pair_sets(self) -> list[Path]:
        """One container may lie anywhere, so the pair sets beside it need not be its own."""
        return [] if self.path.is_file() else super().pair_sets

    @cached_property
    def _names_repeat(self) -> bool:
        if len(self.contents.files) == 1:
            return False
        return len(np.unique(hashes_of(self.member_name, len(self)))) < len(self)

    def member(self, row: int) -> int:
        """Return the image's row in `contents`."""
        return row

    def member_name(self, row: int) -> str:
        return self.contents.name(self.member(row))

    def container(self, row: int) -> Path:
        return self.contents.files[self.contents.file_of(self.member(row))]

    def read_file(self, row: int) -> bytes:
        return self.contents.read(self.member(row))

    def source_path(self, row: int) -> str:
        name = self.member_name(row)
        return f"{self.container(row).name}/{name}" if self._names_repeat else name

    def locate(self, row: int) -> str:
        return _where(self.contents, self.member(row))

    def _choose_files(self, path: Path, options: SourceOptions) -> list[Path]:
        """List the files to read, and refuse them unless they are one whole dataset."""
        self.path, files = path, series.chosen_containers(path)
        if path.is_dir():
            self._check_split(files, options)
        others = [file for file in files if _is_parquet(file) != _is_parquet(files[0])]
        if self.are_shards:
            others += filter(is_zip, files)
            if path.is_dir():
                others += (f for f in files if series.series_of(f) != series.series_of(files[0]))
        if others:
            raise UserError(
                f"{path} has both {files[0].name} and {others[0].name}, which may be different "
                f"datasets. Name the files to read, as in {_pattern(files[0])}."
            )
        if self.are_shards:
            series.check_one_split(files, are_shards=True)
            self._check_one_series(files, options)
        series.check_complete(path, files, are_shards=self.are_shards)
        return files

    def _check_one_series(self, files: Sequence[Path], options: SourceOptions) -> None:
        """Refuse a pattern that covers two series, as each may number its own people from 0."""
        firsts = {series.series_of(file): file for file in files if series.are_pieces([file])}
        if len(firsts) > 1 and options.labelled and options.shared_names != "merge":
            one, other, *_ = firsts.values()
            raise UndecidedError(
                f"{self.path} covers both {one.name} and {other.name}, which may be different "
                "datasets. Add --shared-names merge if a label is one person in all of them, or "
                f"give each as a source of its own, as in {_pattern(one)}."
            )

    def _check_split(self, files: Sequence[Path], options: SourceOptions) -> None:
        """Say which of a folder's containers are left out, and refuse it if that is in doubt."""
        folder, everything = self.path, series.containers_at(self.path)
        splits = {file: series.split_of(file.relative_to(folder).as_posix()) for file in everything}
        if splits[files[0]] not in ("", "train", series.folder_split(folder)) and options.labelled:
            raise UserError(
                f"{folder} has no training split. To read its {splits[files[0]]} split, name the "
                f"files, as in {_pattern(files[0])}."
            )
        if not (left_out := sorted(set(everything) - set(files))):
            return
        # An archive may be named after a person, such as Val_Kilmer.zip.
        if not self.are_shards and "" in splits.values():
            raise UserError(
                f"{folder} has {files[0].name} and {left_out[0].name}, which may or may not be of "
                "one split. Name the archives to read, or give a pattern such as '*.zip'."
            )
        log.info(
            f"{folder}: only the training split is read. For {left_out[0].name} and its like, "
            f"give {_pattern(left_out[0])}."
        )

    def _take_samples(
        self, passes: Mapping[Path, Pass], options: SourceOptions, names: Sequence[str] = ()
    ) -> None:
        """Make a row of each member of the shards. `names` are those of the class numbers."""
        self.contents = ContainerFiles(self.path, passes, options)
        if not len(self.contents):
            raise UserError(f"{self.path} holds no images. Download or copy it again.")
        try:
            self._label(options, names)
        except UserError:
            if options.labelled:
                raise
            self.labels, self.numbered = np.zeros(len(self.contents), np.int32), False

    def _label(self, options: SourceOptions, names: Sequence[str]) -> None:
        codes, texts = self.contents.labels()
        first_rows = dict(zip(texts, np.unique(codes, return_index=True)[1].tolist(), strict=True))
        if "" in first_rows:
            raise UserError(
                f"{self.locate(first_rows[''])} has no label. Fill it in, or remove the image."
            )
        numbers, own_names = number_labels(
            self.path, first_rows, self.locate, merge_zeros=options.shared_names == "merge"
        )
        if names and (own_names or numbers.max() >= len(names)):
            highest = texts[numbers.argmax()]
            raise UserError(
                f"{self.locate(first_rows[highest])}: the label is {highest}, but only "
                f"{len(names):,} classes have names. Correct it."
            )
        self.numbered = not own_names
        if spellings := names or own_names.values():
            people, self.names = number_people(spellings, self.path, options)
            numbers = people[numbers]
        else:
            self.names = read_source_names(self.root, self.path)
        self.labels = numbers[codes]


class WebDatasetImages(ContainerImages):
    kind = "WebDataset"

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("label_column", "landmarks", "shared_names", "max_missing")

    @classmethod
    def reads(cls, file: Path, options: SourceOptions) -> bool:
        if is_zip(file) or _is_parquet(file) or options.person_depth:
            return False
        return is_webdataset(file, _label_suffix(options), needs_labels=options.labelled)

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        suffix = _label_suffix(options) if options.labelled or options.label_column else None
        read = partial(shard_samples, label_suffix=suffix, copy=bool(options.scratch))
        self._take_samples(dict.fromkeys(self._choose_files(path, options), read), options)


class ParquetImages(ContainerImages):
    kind = "Parquet"

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("label_column", "landmarks", "shared_names", "max_missing")

    @classmethod
    def reads(cls, file: Path, options: SourceOptions) -> bool:
        return _is_parquet(file)

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        first, *others = files = self._choose_files(path, options)
        layout = read_layout(first, options.label_column, labelled=options.labelled)
        for file in others:
            if read_layout(file, options.label_column, labelled=options.labelled) != layout:
                raise UserError(
                    f"{file} has other columns or class names than {first.name}, so their labels "
                    "may be different people. Convert each by itself, and merge the results."
                )
        read = partial(parquet_rows, image=layout.image, label=layout.label)
        self._take_samples(dict.fromkeys(files, read), options, layout.names)
        self.label_column = layout.label

    @cached_property
    def has_paths(self) -> bool:  # type: ignore[override]
        """Paths are often absent, or are only file names that each person repeats."""
        hashes = hashes_of(self.member_name, len(self))
        return hash("") not in hashes and len(np.unique(hashes)) == len(self)

    def source_path(self, row: int) -> str:
        return self.member_name(row) if self.has_paths else ""

    def locate(self, row: int) -> str:
        number = self.contents.file_of(row)
        return f"{self.contents.files[number]}, row {row - self.contents.firsts[number]}"


class ArchiveImages(ContainerImages):
    """The images of zip or tar archives, as if they had all been unpacked into one folder."""

    kind = "archive"
    numbered = are_shards = False

    @classmethod
    def takes(cls, path: Path) -> tuple[str, ...]:
        return ("landmarks", "person_depth", "shared_names", "max_missing")

    @classmethod
    def reads(cls, file: Path, options: SourceOptions) -> bool:
        return not _is_parquet(file)

    def __init__(self, path: Path, options: SourceOptions = DEFAULT_OPTIONS) -> None:
        read_tar = partial(tar_members, copy=bool(options.scratch))
        passes: dict[Path, Pass] = {
            file: partial(zip_members) if is_zip(file) else read_tar
            for file in self._choose_files(path, options)
        }
        self.contents = contents = ContainerFiles(path, passes, options)
        folders = ArchiveFolders(
            contents.name,
            contents.firsts,
            partial(_where, contents),
            options.person_depth or 1,
            labelled=options.labelled,
        )
        self._top = folders.top
        if not options.labelled:
            self._members, self.skipped = folders.every_image()
            self._check_has_images()
            self.labels = np.zeros(len(self._members), np.int32)
            return
        if self._top:
            log.info("%s: the people's folders are those below %s.", path, self._top.rstrip("/"))
        if left_out := ", ".join(folders.other_splits):
            log.info("%s: only the training split is read. Unpack it to read %s.", path, left_out)
        apart = options.shared_names == "apart"
        scan, self._members = folders.scan([file.name for file in contents.files] if apart else ())
        self._check_has_images(f" in people's folders ({scan.loose_images:,} lie in none)")
        if not options.shared_names and len(contents.files) > 1:
            self._check_people_are_apart(scan.people, scan.counts)
        self.labels, self.names = label_scan(scan, path, options, folders.has)
        self.skipped = scan.skipped

    def member(self, row: int) -> int:
        return self._members.item(row)

    def member_name(self, row: int) -> str:
        return super().member_name(row)[len(self._top) :]

    def _check_has_images(self, place: str = "") -> None:
        if len(self._members):
            return
        refuse_unsupported(self.path, self.contents.names())
        some = ", ".join(islice(self.contents.names(), 3)) or "nothing"
        raise UserError(
            f"{self.path} has no images{place}. It holds {some}. An archive is read as a folder "
            "for each person, at --person-depth. Unpack any other, such as a .rec or a list."
        )

    def _check_people_are_apart(self, people: Sequence[str], counts: Sequence[int]) -> None:
        """Refuse a name in two archives, which may be one set cut by size, or two sets."""
        files = np.searchsorted(self.contents.firsts, self._members, side="right") - 1
        owners: dict[str, int] = {}
        for person, own in zip(people, np.split(files, np.cumsum(counts)[:-1]), strict=True):
            first = owners.setdefault(name_key(person), own[0])
            if len(others := own[own != first]):
                raise UndecidedError(
                    f"{self.contents.files[first]} and {self.contents.files[others[0]].name} both "
                    f"have {person!r}. Add --shared-names merge if a name is one person in all "
                    "archives, or --shared-names apart if they are different people."
                )


def _is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def _label_suffix(options: SourceOptions) -> str:
    return (options.label_column or CLASS_SUFFIX).lstrip(".").lower()


def _where(contents: ContainerFiles, member: int) -> str:
    return f"{contents.files[contents.file_of(member)]}: {contents.name(member)}"


def _pattern(file: Path) -> str:
    return shlex.quote(str(series.wildcard_for(file)))


def _count_loose_images(folder: Path, *, in_folders: bool) -> int:
    """Count a folder's image files, but only until they are too many to be a description's."""
    count = 0
    for entry in folder.iterdir():
        with suppress(OSError):  # Whoever reads the folder reports what cannot be listed.
            if is_hidden(entry.name) or (in_folders and not entry.is_dir()):
                continue
            files = walk_files(entry) if entry.is_dir() else [entry]
            images = (file for file in files if is_image_name(file.name))
            count += len(list(islice(images, _PICTURES_BESIDE_SHARDS + 1)))
        if count > _PICTURES_BESIDE_SHARDS:
            break
    return count
