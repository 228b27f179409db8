"""Where derived files go when they cannot lie beside their source."""

import hashlib
import os
from pathlib import Path

from oneflow_face.system.destination import create_folder


def is_writable(folder: Path) -> bool:
    # Root may write anywhere, but a folder without write bits is meant to stay as it is.
    return bool(folder.stat().st_mode & 0o222) and os.access(folder, os.W_OK)


def cache_folder(kind: str) -> Path:
    """Return the folder in the user's cache for one kind of file."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "oneflow-face", kind)


def cache_path(kind: str, source: Path) -> Path:
    """Return a name in the user's cache that belongs to `source`, an absolute path."""
    cache = cache_folder(kind).parent
    if os.path.isdir(cache):  # noqa: PTH112 - Path's raises where the home cannot be entered.
        create_folder(cache)  # An earlier release left it open, with copies of any dataset in it.
    return cache / kind / hashlib.sha256(os.fsencode(source)).hexdigest()[:32]
