"""The `meta/` files of IJB-B and IJB-C, as InsightFace distributes them."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.system.text import Lines

_FACES = "_name_5pts_score.txt"
_MEDIA = "_face_tid_mid.txt"
_PAIRS = "_template_pair_label.txt"
_FACE_ROW = np.dtype([("name", object), ("landmarks", np.float64, (5, 2)), ("score", np.float32)])
_MEDIA_ROW = np.dtype([("name", object), ("template", np.int64), ("medium", np.int64)])
_PAIR_ROW = np.dtype([("first", np.int32), ("second", np.int32), ("same", np.int8)])


@dataclass(frozen=True, eq=False)
class IjbProtocol:
    """Templates are numbered from 0 here, in the order of their sparse ids."""

    image_folder: Path
    names: np.ndarray
    landmarks: np.ndarray
    """(faces, 5, 2)"""
    detector_scores: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    first: np.ndarray
    """The first template of each pair."""
    second: np.ndarray
    same: np.ndarray


def is_ijb(folder: Path) -> bool:
    return (folder / "meta").is_dir() or (folder / "loose_crop").is_dir()


def read_ijb(folder: Path) -> IjbProtocol:
    faces_path, media_path, pairs_path = _meta_files(folder)
    faces = _read_table(faces_path, _FACE_ROW, "an image name, five x y points and a score")
    media = _read_table(media_path, _MEDIA_ROW, "an image name, a template id and a media id")
    pairs = _read_table(pairs_path, _PAIR_ROW, "two template ids and 1 or 0")
    if len(faces) != len(media):
        raise UserError(
            f"{faces_path} has {len(faces):,} rows and {media_path} has {len(media):,}, but they "
            "are joined row by row. Fetch the meta folder again."
        )
    finite = np.isfinite(faces["landmarks"]).all(axis=(1, 2)) & np.isfinite(faces["score"])
    _require(finite, faces_path, "has a number that is not finite")
    _require((pairs["same"] == 0) | (pairs["same"] == 1), pairs_path, "does not end in 1 or 0")
    ids, templates = np.unique(media["template"], return_inverse=True)
    for side in ("first", "second"):
        numbers = np.searchsorted(ids, pairs[side]).clip(max=len(ids) - 1)
        _require(
            ids[numbers] == pairs[side], pairs_path, f"has a template not in {media_path.name}"
        )
        pairs[side] = numbers
    return IjbProtocol(
        image_folder=folder / "loose_crop",
        names=faces["name"],
        landmarks=faces["landmarks"],
        detector_scores=faces["score"],
        templates=templates,
        media=media["medium"].copy(),
        first=pairs["first"],
        second=pairs["second"],
        same=pairs["same"].astype(bool),
    )


def _meta_files(folder: Path) -> list[Path]:
    meta = folder / "meta"
    stems = [stem for stem in ("ijbb", "ijbc") if (meta / f"{stem}{_FACES}").is_file()]
    if len(stems) != 1:
        raise UserError(f"{meta} should hold either ijbb{_FACES} or ijbc{_FACES}. Check the path.")
    paths = [meta / f"{stems[0]}{ending}" for ending in (_FACES, _MEDIA, _PAIRS)]
    for path in [*paths, folder / "loose_crop"]:
        if not path.exists():
            raise UserError(f"{path} is missing. Unpack the whole set again.")
    return paths


def _read_table(path: Path, row: np.dtype, expected: str) -> np.ndarray:
    lines = iter(Lines(path))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # That there are no rows is said below.
            table = np.loadtxt(lines, dtype=row, comments=None, ndmin=1, encoding="utf-8")
    except ValueError as error:
        found = str(error).split(";")[0].rstrip(".")
        raise UserError(f"{path}: {found}. Each line should be {expected}.") from error
    if not len(table):
        raise UserError(f"{path} is empty. Fetch the meta folder again.")
    return table


def _require(right: np.ndarray, path: Path, problem: str) -> None:
    if not right.all():
        raise UserError(f"{path}: row {right.argmin() + 1} {problem}. Fetch the meta folder again.")
