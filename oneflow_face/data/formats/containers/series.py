"""Which container files does a path stand for, and are they all there?

The path is one file, a folder of them, or a pattern such as `faces-{0000..0099}.tar` or `*.tar`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from oneflow_face.data.formats.image_folder import is_hidden, natural_order
from oneflow_face.errors import UserError

_CONTAINER = re.compile(
    r"(.+?)(?<!\.pth)(\.(?:parquet|zip|tar|tgz|tbz2?|txz|tzst|tar\.(?:gz|bz2|xz|zstd?)))", re.I
)
# Older releases of `datasets` end a name with a hash.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(?:-of-([0-9]{1,9})(?:-[0-9a-f]{16})?)?")
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test|eval)(?![a-z])", re.I)
_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{}]*,[^{}]*))\}")
_UNFINISHED = (".part", ".crdownload", ".aria2")
_SUBFOLDERS = ("", "data", "train", "data/train")
_MAX_FILES = 1_000_000


class Numbering(NamedTuple):
    prefix: str
    digits: str
    total: str
    """The number after `-of-`, if the name has one."""


def is_container(name: str) -> bool:
    return bool(_CONTAINER.fullmatch(name))


def is_pattern(path: Path) -> bool:
    has_wildcards = "*" in path.name or _BRACES.search(path.name)
    return bool(has_wildcards) and is_container(path.name) and not path.exists()


def is_present(path: Path) -> bool:
    """Tell whether `path` exists, or is a pattern that fits a file."""
    return any(map(Path.exists, _matches(path))) if is_pattern(path) else path.exists()


def suffix_of(file: Path) -> str:
    """Return a container's whole suffix, such as `.tar.gz`."""
    return _CONTAINER.sub(r"\2", file.name)


def numbering(file: Path) -> Numbering | None:
    container = _CONTAINER.fullmatch(file.name)
    found = container and _NUMBERED.fullmatch(container[1])
    return Numbering(*found.groups("")) if found else None


def series_of(file: Path) -> tuple[Path, str, str]:
    """Return a value that the numbered files of one set have in common."""
    number = numbering(file)
    return (file.parent, number.prefix, number.total) if number else (file.parent, file.name, "")


def split_of(name: str) -> str:
    """Return the last split that a name or a relative path mentions, or nothing."""
    split = "".join(_SPLIT.findall(name)[-1:]).lower()
    return "train" if split == "training" else split


def folder_split(folder: Path) -> str:
    """Return the split that is a folder's whole name, or nothing."""
    return split_of(folder.name) if _SPLIT.fullmatch(folder.name) else ""


def containers_at(path: Path) -> list[Path]:
    """List every container that `path` names or holds, of whatever split."""
    if path.is_dir():
        return [file for name in _SUBFOLDERS for file in _containers_in(path / name)]
    if not is_pattern(path):
        return [path] if is_container(path.name) else []
    files = _matches(path)
    if missing := [file for file in files if not file.exists()]:
        raise _missing(missing[0], f"{len(missing):,} of the {len(files):,} files of {path.name}")
    check_one_split(files)
    return files


def chosen_containers(path: Path) -> list[Path]:
    """List the containers that are read. Of a folder with several splits, that is training's."""
    files = containers_at(path)
    if not path.is_dir():
        return files
    splits = defaultdict(list)
    for file in files:
        splits[split_of(file.relative_to(path).as_posix())].append(file)
    return splits["train"] or splits[""] or files


def check_one_split(files: Iterable[Path], *, are_shards: bool = False) -> None:
    """Refuse training's files beside another split's. Shards that name no split are training's."""
    unnamed = "train" if are_shards else ""  # An archive may be a person's, as Val_Kilmer.zip is.
    splits = {split_of(file.name) or folder_split(file.parent) or unnamed: file for file in files}
    if (train := splits.pop("train", None)) and (others := splits.keys() - {""}):
        raise UserError(
            f"{train} and {splits[min(others)]} are of different splits, which are never mixed. "
            "Give only one split's files. To use both, convert each and merge the results."
        )


def check_complete(path: Path, files: Sequence[Path], *, are_shards: bool) -> None:
    """Refuse a gap in the files' numbers, unless `path` says exactly which files are meant.

    Shards count from 0. Other archives may count from 1, or end in a number such as a year.
    """
    if path.is_file() or (is_pattern(path) and "*" not in path.name):
        return
    for folder in {file.parent for file in files}:
        for file in folder.iterdir():
            if file.suffix in _UNFINISHED and is_container(file.stem):
                raise UserError(f"{file} is an unfinished download. Finish it, or remove it.")
    series = defaultdict(list)
    for file in files:
        if number := numbering(file):
            series[series_of(file)].append((int(number.digits), number, file))
    for found in map(sorted, series.values()):
        for (value, _, file), (following, _, other) in pairwise(found):
            if value == following:
                raise UserError(f"{file} and {other.name} have one number. Remove one of them.")
        (lowest, number, file), highest = found[0], found[-1][0]
        if number.total:
            first = int(highest == int(number.total) and lowest > 0)
            wanted = range(first, first + int(number.total))
        elif are_shards and len(number.digits) > 1 and number.digits[0] == "0":
            wanted = range(highest + 1)
        elif lowest == 1 or number.digits[0] == "0" or (are_shards and len(found) > 1):
            wanted = range(min(lowest, 1), highest + 1)
        else:
            continue
        present = {value for value, _, _ in found}
        if (absent := next((each for each in wanted if each not in present), None)) is not None:
            name = _renumbered(file, str(absent).zfill(len(number.digits)))
            raise _missing(name, f"{len(wanted) - len(present):,} of {len(wanted):,} files")


def are_pieces(files: Sequence[Path]) -> bool:
    """Tell whether files of one series are numbered as pieces are, and not as years or versions."""
    numbers = list(filter(None, map(numbering, files)))
    is_counted = any(each.total or each.digits.startswith("0") for each in numbers)
    return is_counted and len({each.digits for each in numbers}) == len(files)


def pattern_for(files: Sequence[Path]) -> Path:
    """Write the files of one series as a range from the first to the last."""
    numbers = sorted((each.digits for each in map(numbering, files) if each), key=int)
    ranged = _renumbered(files[0], f"{{{numbers[0]}..{numbers[-1]}}}")
    if strays := set(files) - set(_matches(ranged)):
        raise UserError(
            f"{min(strays)} is not named as the other shards are. Give their folder, or a pattern "
            "in quotes with `*`."
        )
    return ranged


def wildcard_for(file: Path) -> Path:
    """Return a pattern for the file's whole series, or the file itself if it has no number."""
    number = numbering(file)
    return file.with_name(f"{number.prefix}*{suffix_of(file)}") if number else file


def _renumbered(file: Path, digits: str) -> Path:
    number = numbering(file)
    assert number
    return file.with_name(number.prefix + digits + file.name[len(number.prefix + number.digits) :])


def _missing(file: Path, how_many: str) -> UserError:
    return UserError(
        f"{file} is missing ({how_many}). Download or copy it. To use only some files, name them "
        "in quotes, as in 'NAME-{0001..0099}.tar' or 'NAME-{0000,{0002..0099}}.tar'."
    )


def _containers_in(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):  # noqa: PTH112 - Path's raises where it cannot be entered.
        return []
    with os.scandir(folder) as entries:
        names = [each.name for each in entries if is_container(each.name) and not each.is_dir()]
    return [folder / name for name in natural_order(names) if not is_hidden(name)]


def fitting(pattern: Path, names: Iterable[str]) -> list[str]:
    """Keep the names that the last part of a pattern stands for."""
    expanded = _without_braces(pattern)
    wild = [each for each in expanded if "*" in each]
    return [
        name for name in names if name in expanded or any(fnmatchcase(name, each) for each in wild)
    ]


def _matches(pattern: Path) -> list[Path]:
    """Expand a pattern as a shell does. Only a name with `*` is compared with what exists."""
    names = natural_order(_without_braces(pattern))
    if "*" in pattern.name:
        names = fitting(pattern, (file.name for file in _containers_in(pattern.parent)))
    return [pattern.with_name(name) for name in names]


def _without_braces(pattern: Path) -> set[str]:
    names, waiting, expansions = set(), [pattern.name], 0
    while waiting:
        name = waiting.pop()
        if not (braces := _BRACES.search(name)):
            names.add(name)
            continue
        first, last, listed = braces.groups("")
        low, high = sorted(int(end or 0) for end in (first, last))
        if (expansions := expansions + listed.count(",") + high - low + 1) > _MAX_FILES:
            raise UserError(f"{pattern} names over {_MAX_FILES:,} files. Check its numbers.")
        width = max((len(end) for end in (first, last) if end.startswith("0")), default=0)
        numbers = (str(number).zfill(width) for number in range(low, high + 1))
        choices = listed.split(",") if listed else numbers
        waiting += (name[: braces.start()] + each + name[braces.end() :] for each in choices)
    return names
