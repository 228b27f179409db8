"""The checksum of large files: XXH3 with 128 bits, which is several times faster than any disk."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import xxhash

Buffer = bytes | memoryview

_BLOCK_BYTES = 1 << 20


def xxh128(pieces: Iterable[Buffer]) -> str:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def xxh128_of_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return xxh128(iter(partial(file.read, _BLOCK_BYTES), b""))
