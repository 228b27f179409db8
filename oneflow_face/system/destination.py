"""May this path be written, and how openly?

Every result that a user names passes `check_destination` or `check_output_folder` before any long
work. Every copy or cache that we make unasked starts with `create_folder` or `create_file`.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system.urls import is_url, scheme_of

PathLike = str | Path

_ACL = "system.posix_acl_access"


def local_path(given: PathLike) -> Path:
    """Expand `~` in a destination, and refuse a URL, which would become a local folder."""
    if is_url(given):
        # The rest of a URL may hold a password, so the message leaves it out.
        raise UserError(
            f"The destination {scheme_of(given)}... is a URL, which only a run's output can "
            "be. Give a local or mounted path, and upload the result afterwards."
        )
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on an unknown user.


def check_destination(
    given: PathLike,
    *,
    inputs: Iterable[PathLike | None],
    overwrite: bool,
    folder: bool = False,
) -> Path:
    """Return the path of a result that replaces whatever has its name, or refuse it.

    The result is a file, or with `folder` a whole folder. `inputs` are all the paths that the
    command reads. Nothing is created.
    """
    path = _check_kind(local_path(given), folder=folder)
    if path.exists():
        check_not_input(path, inputs)
        if not overwrite:
            raise UserError(f"{path} already exists. Choose another name, or add --overwrite.")
    return path


def check_output_folder(given: PathLike, *, outside: Iterable[PathLike | None] = ()) -> Path:
    """Return the path of a folder that results are put into, beside what it holds already.

    It may not be, or lie in, one of the folders `outside`. Nothing is created.
    """
    path = _check_kind(local_path(given), folder=True)
    for source in _existing(outside):
        if source.is_dir() and _lies_in(path, source):
            raise UserError(f"{path} lies in the input {source}. Choose a folder outside it.")
    return path


def check_not_input(path: Path, inputs: Iterable[PathLike | None]) -> None:
    """Refuse to replace or remove `path` if it is an input, or a folder that holds one."""
    if not path.exists():
        return
    for source in _existing(inputs):
        if source.samefile(path):
            raise UserError(
                f"Writing {path} would replace the input {source}. Choose another name."
            )
        if _lies_in(source, path):
            raise UserError(
                f"Writing {path} would replace the input {source}, which lies in it. "
                "Choose another name."
            )


def check_owner(path: Path) -> None:
    """Refuse what another user has put under our name, as they could read or change its files."""
    if not os.path.lexists(path):
        return
    # Some mounts, such as NFS with root_squash, give all their files to one other user.
    if path.lstat().st_uid not in (os.geteuid(), path.parent.stat().st_uid):
        raise UserError(f"{path} belongs to another user. Remove it, or choose another folder.")


def create_folder(path: Path, *, like: Iterable[Path] | None = None) -> None:
    """Make a folder for copies, or close the one that is there, before anything is put into it.

    Other users can read it only if they can read every path in `like`. Without `like` it is
    private.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = _allowed_mode(like, _new_group(path.parent))
    path.mkdir(mode, exist_ok=True)
    _limit(path, mode)


def create_file(path: Path, *, like: Iterable[Path] | None = None) -> None:
    """Make an empty file to write a copy into, as open as `create_folder` makes a folder."""
    mode = _allowed_mode(like, _new_group(path.parent))
    path.touch(mode & 0o666)
    _limit(path, mode)


def restrict(path: Path, *, like: Iterable[Path] | None = None) -> None:
    """Close an existing copy, and all that is in it, to those who cannot read all of `like`."""
    mode = _allowed_mode(like, path.stat().st_gid)
    for each in (path, *path.rglob("*")):
        if not each.is_symlink():
            _limit(each, mode)


def _check_kind(path: Path, *, folder: bool) -> Path:
    if path.exists() and path.is_dir() != folder:
        found, wanted = ("file", "folder") if folder else ("folder", "file")
        raise UserError(f"{path} is a {found}, and the result is a {wanted}. Choose another name.")
    if path.exists() and not (folder or path.is_file()):
        raise UserError(f"{path} is a device or a pipe, and the result is a file. Name a file.")
    if file := next((each for each in path.parents if each.is_file()), None):
        raise UserError(f"{path} cannot be written, as {file} is a file. Choose another name.")
    return path


def _existing(paths: Iterable[PathLike | None]) -> Iterable[Path]:
    expanded = (os.path.expanduser(path) for path in paths if path)  # noqa: PTH111
    return map(Path, filter(os.path.exists, expanded))


def _lies_in(path: Path, folder: Path) -> bool:
    """Tell whether `folder` is `path` or holds it, or holds a link by which `path` is reached."""
    named = Path(os.path.abspath(path))  # noqa: PTH100 - the links on the way count too.
    steps = [path.resolve(), *(each.resolve() for each in named.parents)]
    return any(
        each.exists() and each.samefile(folder) for step in steps for each in (step, *step.parents)
    )


def _new_group(parent: Path) -> int:
    facts = parent.stat()
    return facts.st_gid if facts.st_mode & stat.S_ISGID else os.getegid()


def _allowed_mode(sources: Iterable[Path] | None, group: int) -> int:
    """Return the widest mode that shows a copy, owned by `group`, only to readers of `sources`."""
    if sources is None:
        return 0o700
    mode, seen = 0o755, set[Path]()
    for source in sources:
        real = source.resolve()
        mode &= _mode_of_readers(real, group, needed=0o5 if real.is_dir() else 0o4)
        for parent in real.parents:
            if parent in seen:
                break
            seen.add(parent)
            mode &= _mode_of_readers(parent, group, needed=0o1)
        if mode == 0o700:
            break
    return mode


def _mode_of_readers(path: Path, group: int, needed: int) -> int:
    facts = path.stat()
    with suppress(OSError, AttributeError):  # Only some systems have access control lists.
        if _ACL in os.listxattr(path):  # The mode's bits then do not say who can read.
            return 0o700
    for_group, for_others = (facts.st_mode >> shift & needed == needed for shift in (3, 0))
    if for_group and for_others:
        return 0o755
    return 0o750 if for_group and facts.st_gid == group else 0o700


def _limit(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if excess := mode & 0o077 & ~allowed:
        # Another user's copy is theirs to close, and some file systems keep no modes.
        with suppress(OSError):
            path.chmod(mode & ~excess)
