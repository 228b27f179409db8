"""What one pass over a container finds in it."""

from pathlib import Path
from typing import NamedTuple

from oneflow_face.errors import UserError

NO_PLACE = -1
LINK = "a link, which is not followed"

_LFS_POINTER = b"version https://git-lfs"


class Member(NamedTuple):
    """A file of an archive, or a sample of a shard. Its name is only ever text."""

    name: str
    size: int = 0
    data: bytes = b""
    """The image, if the pass has read it."""
    place: int = NO_PLACE
    """Where a later read finds the image: an offset in a plain tar, or an index in a zip."""
    problem: str = ""
    """Why the image cannot be read."""
    label: str = ""


def tidy_name(name: str) -> str:
    """Return a member's name as it would be after unpacking: without `./` or a leading slash."""
    if name.startswith("/") or "./" in name or "//" in name:
        return "/".join(part for part in name.split("/") if part not in ("", "."))
    return name


def damaged(path: Path, cause: object) -> UserError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return UserError(f"{path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
    return UserError(f"{path} is cut short or damaged ({cause}). Download or copy it again.")


def missing_pyarrow(path: Path) -> UserError:
    return UserError(f"Reading {path} needs pyarrow. Run `pip install 'oneflow-face[parquet]'`.")
