"""A lock that admits one process at a time to a folder. The kernel frees it if its holder dies."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path, when_busy: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold the folder's lock. If it is taken, call `when_busy`, which may raise, and then wait."""
    descriptor = os.open(folder, os.O_RDONLY)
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
