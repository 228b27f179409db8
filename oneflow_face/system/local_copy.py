"""Verified local copies of files at a URL. One process of a node fetches while the others wait.

A copy lies in a private folder, with its URL and a journal of the versions that were fetched:

    stores/HASH/.url   stores/HASH/.journal   stores/HASH/NAME/...
"""

import filecmp
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.bucket import Bucket, Entry
from oneflow_face.system.cache import cache_folder
from oneflow_face.system.checksum import xxh128_of_file
from oneflow_face.system.console import progress
from oneflow_face.system.destination import check_owner, create_folder
from oneflow_face.system.lock import locked
from oneflow_face.system.resources import room_in, size_text
from oneflow_face.system.urls import as_url, is_url, split_url

log = logging.getLogger(__name__)

Listing = dict[str, Entry]

_URL = ".url"
_JOURNAL = ".journal"
_LOCK = ".lock"
_AT_ONCE = 16
_WORTH_SAYING = 1 << 20


def copies_folder(within: Path | None = None) -> Path:
    """Return the user's folder of copies: in the cache, or else within a shared folder."""
    return within / f"oneflow-face-{os.geteuid()}" if within else cache_folder("stores")


def make_copy_folder(holder: Path, url: str) -> Path:
    """Make `holder` the private home of a copy of `url`, and return the copy's folder."""
    create_folder(holder)
    if not (holder / _URL).exists():
        atomic.write_text(holder / _URL, url)
    folder = holder / _copy_name(url)
    folder.mkdir(exist_ok=True)
    return folder


def origin_of(path: str | Path) -> str:
    """Return the URL that a path in the cache stands for. Any other path stands for itself."""
    if is_url(path):
        return as_url(path)
    with suppress(ValueError, FileNotFoundError):
        holder, _, *inside = Path(path).absolute().relative_to(copies_folder()).parts
        return "/".join([(copies_folder() / holder / _URL).read_text(encoding="utf-8"), *inside])
    return str(path)


def with_origins(message: str) -> str:
    """Put its URL in place of each copy that a message names."""
    for holder in re.findall(re.escape(str(copies_folder())) + "/[0-9a-f]{12}(?=/)", message):
        with suppress(OSError):
            url = Path(holder, _URL).read_text(encoding="utf-8")
            message = message.replace(f"{holder}/{_copy_name(url)}", url)
    return message


def local_file(name: str | Path) -> Path:
    """Return the path of one file that the user has named, fetching it if the name is a URL."""
    if not is_url(name):
        return Path(name).expanduser()
    parent, file = split_url(url := as_url(name))
    bucket = Bucket(parent or url)
    copy = LocalCopy(bucket, lambda: entries(bucket, [file]), name=url)
    if not copy.files:
        raise UserError(f"there is no file at {url}. Check the name.")
    return copy.fetch(copy.files) / file


def entries(bucket: Bucket, names: Iterable[str]) -> Listing:
    """Describe those of the named files that exist. That needs no right to list their folder."""
    return {name: entry for name in names if (entry := bucket.entry(name))}


class LocalCopy:
    """The copy of those files of a bucket that `list_files` lists. `name` tells copies apart."""

    def __init__(
        self,
        bucket: Bucket,
        list_files: Callable[[], Listing],
        *,
        name: str,
        within: Path | None = None,
    ) -> None:
        self._bucket, self._list_files, self._name = bucket, list_files, name
        self.within = within
        """A folder to keep the copy in, in place of the cache."""
        # Hidden files are no data, and a name such as `..` would lead out of the copy.
        self.files = {
            name: entry
            for name, entry in list_files().items()
            if all(part and not part.startswith(".") for part in name.split("/"))
        }

    def fetch(self, names: Iterable[str], checksums: Mapping[str, str] | None = None) -> Path:
        """Bring the named files up to date, and return the copy's folder.

        Each must have its listed size, any published SHA-256, and its XXH128 in `checksums`.
        """
        check_owner(copies := copies_folder(self.within))
        create_folder(copies)
        holder = copies / hashlib.sha256(os.fsencode(self._name)).hexdigest()[:12]
        folder = make_copy_folder(holder, self._bucket.url)
        with locked(holder / _LOCK, lambda: log.info("Waiting for the copy of %s.", self._name)):
            current = self._keep_current(folder)
            if wanted := [name for name in names if name not in current]:
                self._download_all(wanted, folder, checksums or {})
        return folder

    def _keep_current(self, folder: Path) -> set[str]:
        """Remove the fetched files that the store no longer has, and return those that it has."""
        stamps, journal = {}, folder.parent / _JOURNAL
        for line in journal.read_bytes().splitlines() if journal.exists() else ():
            with suppress(ValueError):  # A kill may have torn it.
                name, *stamp = json.loads(line)
                stamps[name] = stamp
        current = set()
        for name, stamp in stamps.items():
            with suppress(FileNotFoundError):
                if name in self.files and stamp == _stamp(self.files[name], folder / name):
                    current |= {name} if self.files[name].version else set()
                else:
                    (folder / name).unlink()
                    _remove_if_empty((folder / name).parent, folder)
        return current

    def _download_all(self, names: list[str], folder: Path, checksums: Mapping[str, str]) -> None:
        size = sum(self.files[name].size for name in names)
        if size > (room := room_in(folder)):
            raise UserError(
                f"{self._name} needs {size_text(size)}, and {folder.parents[1]} has room for "
                f"{size_text(room)}. Free some, or move it with XDG_CACHE_HOME or stage_dir."
            )
        if size > _WORTH_SAYING:
            log.info(f"Fetching {len(names):,} file(s), {size_text(size)}, from {self._name}.")
        threads = ThreadPoolExecutor(_AT_ONCE, "fetch")
        with atomic.scratch(folder.parent / "incoming") as incoming, ExitStack() as stack:
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            incoming.mkdir()
            downloads = {
                threads.submit(self._download, name, incoming / str(k), checksums.get(name)): name
                for k, name in enumerate(names)
            }
            with progress("Fetching", size) as advance:
                for download in as_completed(downloads):
                    self._take(downloads[download], download.result(), folder)
                    advance(self.files[downloads[download]].size)
        now = self._list_files()
        if changed := [name for name in names if now.get(name) != self.files[name]]:
            raise self._changed(changed[0])

    def _download(self, name: str, path: Path, checksum: str | None) -> Path:
        entry, url = self.files[name], f"{self._bucket}/{name}"
        try:
            self._bucket.download(name, path)
        except FileNotFoundError:
            raise self._changed(name) from None
        if entry.size and path.stat().st_size != entry.size:
            raise self._changed(name)
        if entry.sha256 and _sha256(path) != entry.sha256:
            raise UserError(f"{url} has arrived with another checksum than the store's. Try again.")
        if checksum and xxh128_of_file(path) != checksum:
            raise UserError(
                f"{url} is not the file that `convert` wrote. Upload it again. If you have changed "
                "it on purpose, remove its line from the checksums in dataset.json."
            )
        atomic.sync(path)
        return path

    def _take(self, name: str, download: Path, folder: Path) -> None:
        target = folder / name
        # A file without a version is fetched every time, and other processes may be reading it.
        if not (target.exists() and filecmp.cmp(download, target, shallow=False)):
            target.parent.mkdir(parents=True, exist_ok=True)
            download.replace(target)
        with (folder.parent / _JOURNAL).open("a") as journal:
            journal.write("\n" + json.dumps([name, *_stamp(self.files[name], target)]))

    def _changed(self, name: str) -> UserError:
        return UserError(
            f"{self._bucket}/{name} changed while it was fetched. Try again once that has ended."
        )


def _copy_name(url: str) -> str:
    return split_url(url)[1].lstrip(".") or "files"


def _stamp(entry: Entry, copy: Path) -> list[str | int]:
    """Describe a fetched file, so that a change in the store or to the copy is noticed."""
    facts = copy.stat()
    return [entry.version, entry.size, facts.st_size, facts.st_mtime_ns]


def _remove_if_empty(inner: Path, folder: Path) -> None:
    with suppress(OSError):
        while inner != folder:
            inner.rmdir()
            inner = inner.parent


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()
