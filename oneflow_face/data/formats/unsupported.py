"""Formats that hold datasets and are not read. They are refused by name."""

import re
from collections.abc import Iterable
from pathlib import Path

from oneflow_face.errors import UserError

_READ = (
    "WebDataset shards, Parquet, zip and tar archives, MXNet RecordIO, OFRecord parts, a folder "
    "per person, and lists of images"
)
_UNREAD = {
    "TFRecord": re.compile(r"\.tfrec(ords?)?(-[0-9]+(-of-[0-9]+)?)?(\.gz)?$|-[0-9]+-of-[0-9]+$"),
    "LMDB": re.compile(r"\.l?mdb$"),
    "Arrow": re.compile(r"\.arrow$"),
}


def refuse_unsupported(source: Path, names: Iterable[str]) -> None:
    """Refuse a source by the `names` of its files. Call this when it has nothing that is read."""
    for name in names:
        for kind, pattern in _UNREAD.items():
            if pattern.search(name.lower()):
                raise UserError(
                    f"{source} is in the {kind} format, which is not read. The formats that are "
                    f"read are {_READ}. Write it as one of those."
                )
