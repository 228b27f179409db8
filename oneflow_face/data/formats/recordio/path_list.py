"""The `list.txt` that DCFace publishes beside its `.rec`: a key and a path on each line."""

from array import array
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.image_folder import PathList, is_image_name
from oneflow_face.data.formats.lists.table import parse_number, read_rows, tidy_path
from oneflow_face.errors import UserError

PATH_LIST = "list.txt"


def read_path_list(path: Path) -> tuple[np.ndarray, PathList]:
    """Return the keys and their paths. Both are empty if the file is some other list."""
    keys, paths, bad_line = array("q"), PathList(), None
    for row, (line, cells) in enumerate(read_rows(path)):
        key = parse_number(cells[0])
        if len(cells) > 1 and is_image_name(cells[1]) and key is not None and _is_key(key):
            keys.append(int(key))
            paths.append(tidy_path(cells[1]))
        elif row or key is not None:  # The first row may be a header.
            bad_line = bad_line or line
    if keys and bad_line:
        raise UserError(f"{path}, line {bad_line}: expected a key and a path. Correct that line.")
    ordered = np.sort(keys)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise UserError(f"{path} has the key {repeated[0]} twice. Remove one of the two lines.")
    return np.asarray(keys), paths


def _is_key(number: float) -> bool:
    return 0 <= number < 2**53 and number % 1 == 0
