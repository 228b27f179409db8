"""Reading many byte ranges of one large file."""

import os
from itertools import repeat
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError

_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def read_spans(descriptor: int, starts: np.ndarray, lengths: np.ndarray, path: Path) -> list[bytes]:
    offsets, sizes = starts.tolist(), lengths.tolist()
    if hasattr(os, "posix_fadvise") and os.fstat(descriptor).st_size > _MEMORY_BYTES // 2:
        # The file will not stay cached. Asking for every range first lets the disk overlap them.
        for offset, size in zip(offsets, sizes, strict=True):
            os.posix_fadvise(descriptor, offset, max(size, 1), os.POSIX_FADV_WILLNEED)
    spans = list(map(os.pread, repeat(descriptor), sizes, offsets))
    if sum(map(len, spans)) != sum(sizes):
        raise UserError(f"{path} shrank while it was being read. Restore it, then run this again.")
    return spans
