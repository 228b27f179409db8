"""Which files does a model at a URL need? They are fetched, and then opened as any local model.

Of a run, that is its small files and one backbone. A head is read from the store, as it is needed.
"""

import re
from functools import partial
from pathlib import Path, PurePosixPath

from oneflow_face.errors import UserError
from oneflow_face.system.bucket import Bucket
from oneflow_face.system.local_copy import Listing, LocalCopy, entries
from oneflow_face.system.urls import split_url
from oneflow_face.weights import run_files
from oneflow_face.weights.checkpoint import BACKBONE, MANIFEST
from oneflow_face.weights.foreign.oneflow_folder import DONE_FILE, PICKLE_FILE
from oneflow_face.weights.run_files import BEST, CHECKPOINTS, MODEL
from oneflow_face.weights.source import MODEL_SUFFIXES, WEIGHTS_IN_FOLDERS

_IN_RUN = re.compile(rf"(.+?)(?:/({CHECKPOINTS}/step-\d+(?:/{BACKBONE})?|{MODEL}))?")
_SMALL_FILES = (run_files.CONFIG, run_files.METRICS, "classes.csv", MANIFEST)
_SIGNS = {MODEL, BACKBONE, DONE_FILE, PICKLE_FILE, *WEIGHTS_IN_FOLDERS}


def holds_model(url: str) -> bool:
    """Tell whether a URL looks like weights of any kind, without fetching anything."""
    if url.lower().endswith((BEST, *MODEL_SUFFIXES)):
        return True
    return not _SIGNS.isdisjoint(files := _run_files(Bucket(url))) or any(map(_is_manifest, files))


def fetch_model(url: str) -> Path:
    """Fetch what is needed of the model, run or checkpoint at a URL, and return its local path."""
    found = _IN_RUN.fullmatch(url.removesuffix(BEST))
    assert found
    bucket, inside = Bucket(found[1]), found[2] or ""
    if not inside and bucket.entry():
        return _fetch_file(url)
    copy = LocalCopy(bucket, partial(_run_files, bucket), name=f"the run {bucket}")
    if {DONE_FILE, PICKLE_FILE} & copy.files.keys():  # OneFlow has a folder for each tensor.
        copy = LocalCopy(bucket, bucket.listing, name=url)
        return copy.fetch(copy.files)
    folder = copy.fetch(name for name in copy.files if name in _SMALL_FILES or _is_manifest(name))
    if url.endswith(BEST) and run_files.finished_checkpoints(folder):
        inside = run_files.expand(f"{folder}{BEST}").relative_to(folder).as_posix()
    if inside.startswith(CHECKPOINTS):
        wanted = [f"{inside.removesuffix(f'/{BACKBONE}')}/{BACKBONE}"]
    else:
        latest = run_files.finished_checkpoints(folder)[:1]
        others = [name for name in WEIGHTS_IN_FOLDERS if name in copy.files][:1]
        wanted = [f"{CHECKPOINTS}/{each.name}/{BACKBONE}" for each in latest]
        wanted += [MODEL, BACKBONE, *others]
    if not (wanted := [name for name in wanted if name in copy.files]):
        raise UserError(f"there is no model and no finished checkpoint at {url}. Check the name.")
    return copy.fetch(wanted) / inside


def _run_files(bucket: Bucket) -> Listing:
    return bucket.listing(recursive=False) | bucket.listing(CHECKPOINTS)


def _is_manifest(name: str) -> bool:
    return bool(re.fullmatch(rf"{CHECKPOINTS}/step-\d+/{MANIFEST}", name))


def _fetch_file(url: str) -> Path:
    """Fetch a file, with any that its maker leaves beside it: ONNX's weights, CVLface's YAML."""
    parent, name = split_url(url)
    bucket = Bucket(parent)
    beside = [f"{name}.data", f"{name}_data"]
    if not name.lower().endswith(".onnx"):
        beside = [f"{PurePosixPath(name).stem}.yaml", "model.yaml"]
    copy = LocalCopy(bucket, partial(entries, bucket, [name, *beside]), name=url)
    return copy.fetch(copy.files) / name
