"""TinyFace's `Testing_Set`: three folders of images, and two MATLAB files that say who is who."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.errors import UserError

PROBES, MATES, DISTRACTORS = "Probe", "Gallery_Match", "Gallery_Distractor"
_LISTS = {
    PROBES: ("probe_img_ID_pairs.mat", "probe_set", "probe_ids"),
    MATES: ("gallery_match_img_ID_pairs.mat", "gallery_set", "gallery_ids"),
}


@dataclass(frozen=True, eq=False)
class TinyFaceList:
    paths: list[str]
    """The images' paths, relative to `Testing_Set`."""
    people: np.ndarray


def testing_set(path: Path) -> Path | None:
    """Return the `Testing_Set` folder that `path` is or holds, or None."""
    places = [path, path / "Testing_Set", path / "tinyface" / "Testing_Set"]
    return next((place for place in places if (place / MATES).is_dir()), None)


def read_list(folder: Path, role: str) -> TinyFaceList:
    """Read the paths and the people of `PROBES` or `MATES`."""
    from scipy.io import loadmat

    file, names_key, people_key = _LISTS[role]
    path = folder / file
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy it from TinyFace's Testing_Set.")
    try:
        table = loadmat(str(path), squeeze_me=True, variable_names=[names_key, people_key])
        names = [f"{role}/{name.strip()}" for name in np.ravel(table[names_key])]
        people = np.ravel(table[people_key]).astype(np.int32)
    except Exception as error:  # SciPy raises a dozen kinds for a damaged file.
        raise UserError(
            f"{path} should be a MATLAB 5 file with {names_key} and {people_key} ({error!r}). "
            "Unpack the set again."
        ) from error
    if not names or len(names) != len(people) or people.min() < 0:
        raise UserError(f"{path} does not give each image one person. Unpack the set again.")
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        raise UserError(
            f"{folder / missing} is named in {file}, but missing. Unpack the set again."
        )
    return TinyFaceList(names, people)
