"""A lock that admits one process at a time to a folder. The kernel frees it if its holder dies."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, when_busy: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold a folder's or a file's lock. If it is taken, call `when_busy`, and then wait.

    `when_busy` may raise. NFS shares only a file's lock between hosts.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # Some network file systems have no locks. Results still appear by an atomic rename.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                when_busy()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
