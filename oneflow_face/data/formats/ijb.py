"""The `meta/` files of IJB-B and IJB-C, as InsightFace distributes them."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.lists.table import plain_heading, read_rows
from oneflow_face.errors import UserError
from oneflow_face.system.text import read_lines

_FACES = "_name_5pts_score.txt"
_MEDIA = "_face_tid_mid.txt"
_PAIRS = "_template_pair_label.txt"
_GALLERIES = {"ijbb": ("S1", "S2"), "ijbc": ("G1", "G2")}
_FACE_ROW = np.dtype([("name", object), ("landmarks", np.float64, (5, 2)), ("score", np.float32)])
_MEDIA_ROW = np.dtype([("name", object), ("template", np.int64), ("medium", np.int64)])
_PAIR_ROW = np.dtype([("first", np.int32), ("second", np.int32), ("same", np.int8)])


@dataclass(frozen=True, eq=False)
class IjbFaces:
    """The faces of an IJB set. Its templates are renumbered from 0, in the order of their ids."""

    folder: Path
    stem: str
    """`ijbb` or `ijbc`."""
    names: np.ndarray
    landmarks: np.ndarray
    """(faces, 5, 2)"""
    detector_scores: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    template_ids: np.ndarray

    @property
    def image_folder(self) -> Path:
        return self.folder / "loose_crop"

    def meta(self, ending: str) -> Path:
        return self.folder / "meta" / f"{self.stem}{ending}"

    @property
    def search_lists(self) -> list[Path]:
        """The probes' list, and those of the two galleries."""
        names = ["probe_mixed", *(f"gallery_{name}" for name in _GALLERIES[self.stem])]
        return [self.meta(f"_1N_{name}.csv") for name in names]

    def numbers(self, ids: np.ndarray, path: Path) -> np.ndarray:
        """Turn the template ids that `path` lists into template numbers."""
        numbers = np.searchsorted(self.template_ids, ids).clip(max=len(self.template_ids) - 1)
        _require(
            self.template_ids[numbers] == ids, path, f"has a template not in {self.stem}{_MEDIA}"
        )
        return numbers.astype(np.int32)


@dataclass(frozen=True, eq=False)
class IjbPairs:
    first: np.ndarray
    """The first template of each pair, which is the enrolled one."""
    second: np.ndarray
    same: np.ndarray


@dataclass(frozen=True, eq=False)
class IjbSearchLists:
    probes: np.ndarray
    """The probes' template numbers, each once and in ascending order."""
    galleries: list[np.ndarray]
    subjects: np.ndarray
    """Every template's subject id, or -1 if no list has it."""


def is_ijb(folder: Path) -> bool:
    return (folder / "meta").is_dir() or (folder / "loose_crop").is_dir()


def read_faces(folder: Path) -> IjbFaces:
    meta = folder / "meta"
    stems = [stem for stem in _GALLERIES if (meta / f"{stem}{_FACES}").is_file()]
    if len(stems) != 1:
        raise UserError(f"{meta} should hold either ijbb{_FACES} or ijbc{_FACES}. Check the path.")
    faces_path, media_path = (meta / f"{stems[0]}{ending}" for ending in (_FACES, _MEDIA))
    _require_present(media_path, folder / "loose_crop")
    faces = _read_table(faces_path, _FACE_ROW, "an image name, five x y points and a score")
    media = _read_table(media_path, _MEDIA_ROW, "an image name, a template id and a media id")
    if len(faces) != len(media):
        raise UserError(
            f"{faces_path} has {len(faces):,} rows and {media_path} has {len(media):,}, but they "
            "are joined row by row. Fetch the meta folder again."
        )
    finite = np.isfinite(faces["landmarks"]).all(axis=(1, 2)) & np.isfinite(faces["score"])
    _require(finite, faces_path, "has a number that is not finite")
    ids, templates = np.unique(media["template"], return_inverse=True)
    return IjbFaces(
        folder=folder,
        stem=stems[0],
        names=faces["name"],
        landmarks=faces["landmarks"],
        detector_scores=faces["score"],
        templates=templates,
        media=media["medium"].copy(),
        template_ids=ids,
    )


def read_pairs(faces: IjbFaces) -> IjbPairs:
    _require_present(path := faces.meta(_PAIRS))
    pairs = _read_table(path, _PAIR_ROW, "two template ids and 1 or 0")
    _require((pairs["same"] == 0) | (pairs["same"] == 1), path, "does not end in 1 or 0")
    first, second = (faces.numbers(pairs[side], path) for side in ("first", "second"))
    return IjbPairs(first, second, pairs["same"].astype(bool))


def read_search_lists(faces: IjbFaces) -> IjbSearchLists:
    _require_present(*faces.search_lists)
    subjects, lists = np.full(len(faces.template_ids), -1, np.int32), []
    for path in faces.search_lists:
        ids, people = _read_search_list(path)
        templates = faces.numbers(ids, path)
        unset = subjects[templates] < 0
        subjects[templates[unset]] = people[unset]
        _require(subjects[templates] == people, path, "has a template of two subjects")
        lists.append(np.unique(templates))
    return IjbSearchLists(lists[0], lists[1:], subjects)


def _read_search_list(path: Path) -> np.ndarray:
    """Return the template and the subject of each row. A template has a row for each face."""
    rows, found = read_rows(path), []
    _, headings = next(rows, (0, []))
    if list(map(plain_heading, headings[:2])) != ["templateid", "subjectid"]:
        raise UserError(f"{path} should start with the headings TEMPLATE_ID,SUBJECT_ID.")
    for line, cells in rows:
        if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells[:2]):
            raise UserError(
                f"{path}, line {line} should start with a template id and a subject id. "
                "Fetch the meta folder again."
            )
        found.append((int(cells[0]), int(cells[1])))
    if not found:
        raise UserError(f"{path} lists no templates. Fetch the meta folder again.")
    return np.array(found).T


def _require_present(*paths: Path) -> None:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} is missing. Unpack the whole set again.")


def _read_table(path: Path, row: np.dtype, expected: str) -> np.ndarray:
    lines = read_lines(path)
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
