"""Reading byte ranges of one large file."""

import os
import resource
import weakref
from itertools import repeat
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError

_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def most_open_files() -> int:
    """A source may have more files than there are descriptors, so it gets a quarter of those."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if limit == resource.RLIM_INFINITY else min(4096, limit // 4)


class OpenFile:
    """A descriptor that stays open for as long as anyone holds this object."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read_spans(self, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
        offsets, sizes = starts.tolist(), lengths.tolist()
        if hasattr(os, "posix_fadvise") and os.fstat(self.descriptor).st_size > _MEMORY_BYTES // 2:
            # The file will not stay cached. Asking for all ranges first lets the disk overlap them.
            for offset, size in zip(offsets, sizes, strict=True):
                os.posix_fadvise(self.descriptor, offset, max(size, 1), os.POSIX_FADV_WILLNEED)
        spans = list(map(os.pread, repeat(self.descriptor), sizes, offsets))
        if sum(map(len, spans)) != sum(sizes):
            raise UserError(f"{self.path} shrank while it was read. Restore it, then start again.")
        return spans
