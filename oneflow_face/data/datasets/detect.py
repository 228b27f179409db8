"""Telling which kind of source a path is."""

import re
from pathlib import Path

from oneflow_face.data.datasets.dataset import open_dataset
from oneflow_face.data.datasets.files import open_folder, open_list
from oneflow_face.data.datasets.ofrecord import as_source
from oneflow_face.data.datasets.parts import parts_folder
from oneflow_face.data.datasets.recordio import open_recordio
from oneflow_face.data.datasets.source import Source
from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES
from oneflow_face.errors import UserError

_NOT_SOURCES = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "an archive. Unpack it first",
    (".xls", ".xlsx", ".ods"): "a spreadsheet. Save it as CSV first",
    (".bin",): "a pair set. `oneflow-face pairs` converts those",
    (".idx",): "only an index. Give the .rec file beside it",
    IMAGE_SUFFIXES: "one image. Give the folder that holds a folder for each person",
}


def open_source(path: Path, prefix: str = "part-", root: Path | None = None) -> Source:
    """Open RecordIO, OFRecord, a folder per person, or a list whose paths start from `root`."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a dataset's folder, a .rec file or a list.")
    if path.is_dir():
        return _open_directory(path, prefix)
    if path.suffix.lower() == ".rec":
        return open_recordio(path)
    for suffixes, advice in _NOT_SOURCES.items():
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {advice}.")
    if re.fullmatch(re.escape(prefix) + "[0-9]+", path.name):
        raise UserError(f"{path} is one part. Give the folder that holds the parts.")
    return open_list(path, root or path.parent)


def _open_directory(path: Path, prefix: str) -> Source:
    if (path / "train.rec").is_file():
        return open_recordio(path / "train.rec")
    if parts_folder(path, prefix):
        return as_source(path, open_dataset(path, prefix))
    recs = sorted(rec for rec in path.glob("*.[rR][eE][cC]") if not rec.name.startswith("."))
    if len(recs) > 1:
        raise UserError(f"{path} has both {recs[0].name} and {recs[1].name}. Name the one to use.")
    return open_recordio(recs[0]) if recs else open_folder(path)
