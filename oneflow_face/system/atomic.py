"""Files and folders that appear whole or not at all."""

import errno
import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_PARTIAL, _LOCK = ".partial", ".writing"
_TOKEN = "[0-9a-f]" * 8


@contextmanager
def writing_to(path: Path | str) -> Iterator[None]:
    """Make an `OSError` name `path`, if it names a temporary file or reports a full disk."""
    try:
        yield
    except OSError as error:
        is_ours = _is_hidden(error.filename) if error.filename else error.errno in NO_ROOM
        if is_ours:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing_to(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, and remove what the block made under that name.

    A locked file beside it shows that the writer is alive. The leftovers of a killed writer are
    removed by the next write in that folder.
    """
    _remove_abandoned(path)
    with writing_to(path):
        lock, descriptor = _new_lock(path)
        try:
            yield lock.with_suffix(_PARTIAL)
        finally:
            remove(lock.with_suffix(_PARTIAL))
            os.close(descriptor)
            remove(lock)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name to create, and rename it to `path` if the block succeeds.

    The new file is no more open than the one that it replaces. With `durable` it is also synced, so
    that it survives a power cut.
    """
    with scratch(path) as temporary:
        yield temporary
        with suppress(OSError):  # There may be no such file, or no modes on this file system.
            temporary.chmod(temporary.stat().st_mode & (path.stat().st_mode | 0o7700))
        if durable:
            sync(temporary)
        temporary.replace(path)
        if durable:
            sync(path.parent)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace `path` with UTF-8 text."""
    with replacing(path, durable=durable) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _is_hidden(filename: object) -> bool:
    """Tell whether a path is, or lies in, one of our temporary names."""
    return any(part.endswith((_PARTIAL, _LOCK)) for part in Path(str(filename)).parts)


def _new_lock(path: Path) -> tuple[Path, int]:
    while True:
        lock = path.with_name(f".{path.name}.{os.urandom(4).hex()}{_LOCK}")
        # NFS shares a lock between hosts only on a file that is open for writing.
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # Where there are no locks, nothing counts as abandoned.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if lock.exists():  # Until it was locked, another writer could take it for abandoned.
            return lock, descriptor
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    for lock in path.parent.glob(f".*.{_TOKEN}{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(lock.with_suffix(_PARTIAL))
            remove(lock)
    # Other programs name their files alike, so without a lock only this very name is ours.
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{_TOKEN}{_PARTIAL}"):
        with suppress(OSError):
            if not partial.with_suffix(_LOCK).exists():
                remove(partial)
