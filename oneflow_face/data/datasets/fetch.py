"""Which files does a source at a URL need? They are fetched, and then read as any local source."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.containers import series
from oneflow_face.data.formats.dataset_folder import (
    MANIFEST,
    NAME_MAP,
    SPLITS,
    read_dataset_manifest,
)
from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES
from oneflow_face.data.formats.recordio.path_list import PATH_LIST
from oneflow_face.data.formats.source_paths import SUFFIX as PATHS
from oneflow_face.errors import UserError
from oneflow_face.system.bucket import Bucket
from oneflow_face.system.local_copy import Listing, LocalCopy, entries, local_file
from oneflow_face.system.urls import as_url, is_url, split_url

_BESIDE = (MANIFEST, NAME_MAP, PATH_LIST, "property")
_PAIR_SETS = (".bin", f".bin{PATHS}")
_RECORDIO = (".rec", ".idx", ".lst")


def local_source(
    name: str | Path, options: SourceOptions = DEFAULT_OPTIONS, stage_dir: Path | None = None
) -> Path:
    """Return the local path of a source or a set, fetching it first if its name is a URL.

    Parts go into any `stage_dir`. All else goes into the cache, as it is converted first.
    """
    if not is_url(name):
        return Path(name).expanduser()
    parent, last = split_url(url := as_url(name))
    copy, inside = _copy_of(url, parent, last, options)
    tops = {name.partition("/")[0] for name in copy.files}
    if not (series.fitting(Path(inside), tops) if inside else tops):
        raise UserError(f"there is nothing at {url}. Check the name, and your login.")
    names = list(copy.files)
    if _has_parts(names, options):
        copy.within = stage_dir
        if not last.endswith(_RECORDIO):  # The parts were converted from these.
            names = [name for name in names if not name.endswith(_RECORDIO)]
    folder = copy.fetch({MANIFEST} & copy.files.keys())
    return copy.fetch(names, read_dataset_manifest(folder).get("checksums")) / inside


def with_local_files(options: SourceOptions) -> dict[str, Any]:
    """Fetch what the options name by URL, and return their new values."""
    fetchers: dict[str, Callable[[str], Path]] = {"root": local_source, "landmarks": local_file}
    named = {key: getattr(options, key) or "" for key in fetchers}
    return {key: fetchers[key](name) for key, name in named.items() if is_url(name)}


def _copy_of(url: str, parent: str, last: str, options: SourceOptions) -> tuple[LocalCopy, str]:
    """Choose the files that the URL needs. Return their copy, and the URL's name inside it."""
    if not parent:
        return LocalCopy(bucket := Bucket(url), bucket.listing, name=url), ""
    bucket, copy = Bucket(parent), partial(LocalCopy, name=url)
    if series.is_pattern(Path(last)):
        return copy(bucket, partial(_with_neighbours, bucket, last)), last
    if not bucket.entry(last):
        if last in SPLITS:  # A dataset's names and pair sets lie beside its splits.
            return copy(bucket, lambda: bucket.listing(last) | _with_neighbours(bucket, last)), last
        return copy(bucket := Bucket(url), bucket.listing), ""
    if last.lower().endswith(_RECORDIO):
        return copy(bucket, partial(_with_neighbours, bucket, last)), last
    if series.is_container(last):
        return copy(bucket, partial(entries, bucket, [last, NAME_MAP])), last
    if options.root or last.lower().endswith((".bin", *IMAGE_SUFFIXES)):
        return copy(bucket, partial(entries, bucket, [last, last + PATHS])), last
    return copy(bucket, bucket.listing), last  # A list's images lie in its folder.


def _with_neighbours(bucket: Bucket, last: str) -> Listing:
    """List the files that `last` names or matches, and those beside them that say how to read."""
    files, stem = bucket.listing(recursive=False), PurePosixPath(last).stem
    own = {*series.fitting(Path(last), files), last + PATHS, *_BESIDE}
    if last.lower().endswith(_RECORDIO):
        own |= {stem + suffix for suffix in _RECORDIO}
    return {
        name: entry for name, entry in files.items() if name in own or name.endswith(_PAIR_SETS)
    }


def _has_parts(names: list[str], options: SourceOptions) -> bool:
    part = re.compile(rf"(train/){{0,2}}{re.escape(options.source_prefix)}[0-9]+")
    return any(map(part.fullmatch, names))
