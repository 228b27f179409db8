"""The part files of a dataset: where they are, and reading from any number of them."""

import functools
import logging
import os
import re
import resource
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)


def parts_folder(path: Path, prefix: str = "part-") -> Path | None:
    """The first of `path`, `path/train` and `path/train/train` that holds parts."""
    for folder in (path, path / "train", path / "train" / "train"):
        if folder.is_dir() and _numbered(folder, prefix):
            return folder
    return None


def recordio_at(path: Path, prefix: str = "part-") -> Path | None:
    """The `.rec` file that `path` is or holds, unless there are parts to read."""
    rec = path if path.suffix.lower() == ".rec" and not path.is_dir() else path / "train.rec"
    return rec if rec.is_file() and not parts_folder(path, prefix) else None


def find_parts(path: Path, prefix: str = "part-", suffix_length: int | None = None) -> list[Path]:
    """List a dataset's parts by number, and report any that is missing."""
    folder = parts_folder(path, prefix)
    if folder is None:
        raise UserError(_why_no_parts(path, prefix))
    found = _numbered(folder, prefix)
    if suffix_length is not None:
        example = found[0][1]
        found = [(n, name) for n, name in found if name == prefix + str(n).zfill(suffix_length)]
        if not found:
            raise UserError(
                f"{folder} has parts named like {example}, which does not fit "
                f"part_name_suffix_length={suffix_length}. Correct that setting, or remove it."
            )
    _check_numbers(folder, prefix, found)
    return [folder / name for _, name in found]


def _numbered(folder: Path, prefix: str) -> list[tuple[int, str]]:
    pattern = re.compile(re.escape(prefix) + "([0-9]+)")
    with os.scandir(folder) as entries:
        return sorted(
            (int(match[1]), entry.name)
            for entry in entries
            if (match := pattern.fullmatch(entry.name)) and not entry.is_dir()
        )


def _check_numbers(folder: Path, prefix: str, found: list[tuple[int, str]]) -> None:
    for (number, name), (following, next_name) in pairwise(found):
        if following == number:
            raise UserError(
                f"{folder} has both {name} and {next_name}. Remove one set of parts, or choose "
                "one with part_name_suffix_length."
            )
        if following != number + 1:
            missing = prefix + str(number + 1).zfill(len(name) - len(prefix))
            raise UserError(
                f"{folder / missing} is missing: {name} is followed by {next_name}. "
                "Copy it again, or rename the parts to close the gap."
            )
    if found[0][0] != 0:
        log.warning("%s starts at %s, not at 0: earlier parts are missing.", folder, found[0][1])


def _why_no_parts(path: Path, prefix: str) -> str:
    if not path.exists():
        return f"{path} does not exist. Give the folder that `oneflow-face convert` wrote."
    if recordio_at(path, prefix):
        return (
            f"{path} is RecordIO, and parts are needed here. Make them with `oneflow-face convert`."
            " As ofrecord_path, `train` converts it by itself."
        )
    if not path.is_dir():
        return f"{path} is a file. Give the folder that holds the parts."
    return (
        f"{path} has no parts named {prefix}0, {prefix}00000 or the like, nor has its train "
        "folder. Make them with `oneflow-face convert`, or set part_name_prefix."
    )


class OpenPart:
    """A descriptor that stays open for as long as anyone holds this object."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


def part_opener(parts: Sequence[Path]) -> Callable[[int], OpenPart]:
    """Open parts by position, from any thread, within a quarter of the descriptor limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    kept = 4096 if limit == resource.RLIM_INFINITY else min(4096, limit // 4)
    return functools.lru_cache(kept)(lambda position: OpenPart(parts[position]))
