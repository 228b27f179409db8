"""The files below a URL, through fsspec, which also finds the credentials.

The first read of a store and the first write fail at once, as a wrong name or login should. After
those, an outage is waited out.
"""

import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from oneflow_face.errors import UserError
from oneflow_face.system.atomic import NO_ROOM
from oneflow_face.system.checksum import Buffer
from oneflow_face.system.urls import as_url, scheme_of

log = logging.getLogger(__name__)

Result = TypeVar("Result")

PATIENCE_SECONDS = 900
_LONGEST_PAUSE_SECONDS = 5
_EXTRAS = {"s3://": "s3", "gs://": "gcs", "gcs://": "gcs", "hf://": "hub"}
# Every store has its own words for what changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "mtime", "last_modified")
_LIST_FLATLY = ("s3://", "s3a://", "gs://", "gcs://", "hf://")
"""These stores list a whole tree by themselves, a thousand files a request."""
_REMOVALS_AT_ONCE = 16
_SECRETS_IN_URLS = re.compile(r'\?[^\s"]+|(?<=://)[^/@\s]*@')

_failing_since: dict[tuple[str, str], float | None] = {}
"""Each bucket and kind of access that has worked in this process, and when any outage began."""


class StoreError(UserError):
    """A store refused, or did not answer. That says nothing about the files in it."""


@dataclass(frozen=True)
class Entry:
    size: int
    version: str
    """It changes with the file's content. It is empty if the store does not tell."""
    sha256: str | None
    """The Hugging Face Hub publishes this for large files."""


class Bucket:
    """A `Store` at a URL. `guard` is called before each attempt to change a file, and may raise."""

    def __init__(
        self,
        url: str | Path,
        *,
        guard: Callable[[], None] = lambda: None,
        on_retry: Callable[[], None] = lambda: None,
    ) -> None:
        self.url, self._guard, self._on_retry = as_url(url), guard, on_retry
        self._waits = True
        try:
            import fsspec

            self._files, root = fsspec.core.url_to_fs(self.url)
        except ImportError as error:
            extra = _EXTRAS.get(scheme_of(self.url))
            advice = f'Run: pip install "oneflow-face[{extra}]"' if extra else str(error)
            raise StoreError(f"{self.url} needs another package. {advice}") from None
        except Exception as error:  # Stores' errors share no base.
            raise StoreError(f"{self.url} cannot be opened: {_cause(error)}.") from None
        self._root = root.rstrip("/")
        self._top = re.sub(r"(?<=[^:/])/.*", "", self._root)

    def __str__(self) -> str:
        return self.url

    def listing(self, folder: str = "", *, recursive: bool = True) -> dict[str, Entry]:
        """List the files in a folder by their names from the URL. A missing folder has none."""

        def find() -> Mapping[str, Any]:
            self._files.invalidate_cache()
            if recursive and scheme_of(self.url) in _LIST_FLATLY:
                return self._files.find(self._path(folder), detail=True)
            return self._walk(self._path(folder), recursive=recursive)

        found: Mapping[str, Any] = {}
        with suppress(FileNotFoundError):
            found = self._try("read", folder, find)
        inside = f"{self._path(folder)}/"
        return {
            path.removeprefix(f"{self._root}/"): _entry(facts)
            for path, facts in found.items()
            if path.startswith(inside) and not path.endswith("/") and facts["type"] != "directory"
        }

    def entry(self, name: str = "") -> Entry | None:
        """Describe a file, or return None if no file has that name."""

        def describe() -> Mapping[str, Any]:
            self._files.invalidate_cache()
            return self._files.info(self._path(name))

        with suppress(FileNotFoundError):
            if (facts := self._try("read", name, describe))["type"] != "directory":
                return _entry(facts)
        return None

    def is_readable(self, name: str) -> bool:
        return self.entry(name) is not None

    def read(self, name: str) -> bytes:
        return self._try("read", name, lambda: self._files.cat_file(self._path(name)))

    def read_into(self, name: str, buffer: memoryview) -> bool:
        if fits := len(data := self.read(name)) == len(buffer):
            buffer[:] = data
        return fits

    def download(self, name: str, path: Path) -> None:
        self._try("read", name, lambda: self._files.get_file(self._path(name), str(path)))

    def write(self, name: str, pieces: Sequence[Buffer]) -> None:
        data = b"".join(pieces)
        self._create(name, lambda path: self._files.pipe_file(path, data))

    @contextmanager
    def writing_locally(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="oneflow-face-") as folder:
            yield (path := Path(folder, Path(name).name))
            self.write(name, [path.read_bytes()])

    def copy(self, name: str, to: str) -> None:
        self._create(to, lambda path: self._files.cp_file(self._path(name), path))

    def remove(self, *names: str) -> None:
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

        def remove_all() -> None:
            with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as threads:
                list(threads.map(remove_one, names))

        if names:
            self._try("written", names[0], remove_all)

    def stop_waiting(self) -> None:
        """Have every call, also those under way, give up at its next failure."""
        self._waits = False

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _walk(self, path: str, *, recursive: bool) -> dict[str, Any]:
        """List a folder. fsspec's own walk would take one that fails for an empty one."""
        found = {facts["name"]: facts for facts in self._files.ls(path, detail=True)}
        for name, facts in list(found.items()) if recursive else ():
            if facts["type"] == "directory" and name.rstrip("/").startswith(f"{path}/"):
                with suppress(FileNotFoundError):
                    found |= self._walk(name.rstrip("/"), recursive=True)
        return found

    def _create(self, name: str, create: Callable[[str], object]) -> None:
        def attempt() -> None:
            try:
                create(path := self._path(name))
            except FileNotFoundError:
                # Some stores need folders to be made. Asked to, S3 would make a mistyped bucket.
                if not self._files.exists(self._top):
                    raise
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
                create(path)

        self._try("written", name, attempt)

    def _try(
        self, access: Literal["read", "written"], name: str, call: Callable[[], Result]
    ) -> Result:
        key, pause, began = (scheme_of(self.url) + self._top, access), 0.25, time.monotonic()
        while True:
            if access == "written":
                self._guard()
            try:
                result = call()
            except Exception as error:  # Stores' errors share no base.
                is_answer = access == "read" and isinstance(error, FileNotFoundError)
                if is_answer or getattr(error, "errno", None) in NO_ROOM:
                    raise
                is_refusal = access == "read" and isinstance(error, PermissionError)
                if is_refusal or not (self._waits and _may_wait(key, began, error)):
                    place = f"{self.url}/{name}" if name else self.url
                    raise StoreError(f"{place} cannot be {access}: {_cause(error)}.") from None
                self._on_retry()
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            else:
                if _failing_since.get(key):
                    log.info("%s can be %s again.", *key)
                _failing_since[key] = None
                return result


def _may_wait(key: tuple[str, str], began: float, error: Exception) -> bool:
    """Decide whether to try again. An outage has one limit, however many calls run into it."""
    if key not in _failing_since:
        return False
    if (since := _failing_since[key]) is None:
        _failing_since[key] = since = time.monotonic()
        minutes = PATIENCE_SECONDS / 60
        log.warning("%s cannot be %s (%s). Trying for %g minutes.", *key, _cause(error), minutes)
    return time.monotonic() - min(since, began) < PATIENCE_SECONDS


def _entry(facts: Mapping[str, Any]) -> Entry:
    return Entry(
        size=facts["size"] or 0,
        version=" ".join(str(facts[key]) for key in _VERSION_KEYS if facts.get(key)),
        sha256=(facts.get("lfs") or {}).get("sha256"),
    )


def _cause(error: Exception) -> str:
    """Describe an error without any URL's login or query, which may be signed."""
    text = _SECRETS_IN_URLS.sub("", f"{type(error).__name__}: {error}")
    return text.splitlines()[0][:200].rstrip(".: ")
