"""The text files beside a `.rec`: `.idx` and `property`."""

import re
import warnings
from array import array
from functools import partial
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.lists.table import parse_number, read_rows
from oneflow_face.errors import UserError
from oneflow_face.system.text import read_text

_LINE_BYTES = 4096
_PROPERTY_BYTES = 1 << 20


def read_idx(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and the offsets in an `.idx`, which has one of each on a line."""
    try:
        # NumPy streams the usual form at C speed, and warns of anything odd.
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("error")
            # A stray file with no line ends would be read whole, as one line.
            lines = iter(partial(file.readline, _LINE_BYTES), b"")
            table = np.loadtxt(lines, np.int64, ndmin=2)
        if table.shape[1] == 2:
            return table[:, 0], table[:, 1]
    except (ValueError, OverflowError, Warning):
        pass
    keys, offsets = array("q"), array("q")
    for row, (line, cells) in enumerate(read_rows(path)):
        numbers = [parse_number(cell) for cell in cells]
        if row == 0 and all(number is None for number in numbers):
            continue
        whole = [int(n) for n in numbers if n is not None and 0 <= n < 2**53 and n % 1 == 0]
        if not len(whole) == len(numbers) == 2:
            raise UserError(
                f"{path}, line {line}: found {' '.join(cells)[:100]!r}, not a key and an offset. "
                "Copy the file again, or remove it: the .rec can be read without it."
            )
        keys.append(whole[0])
        offsets.append(whole[1])
    return np.asarray(keys), np.asarray(offsets)


def read_class_count(path: Path) -> int | None:
    """Return the first of `classes,height,width` in a `property` file, if it has such a line."""
    for line in read_text(path, _PROPERTY_BYTES).splitlines():
        numbers = [parse_number(cell) for cell in re.findall(r'[^\s,;"]+', line)]
        if len(numbers) == 3 and all(n is not None and 0 <= n < 2**53 for n in numbers):
            return int(numbers[0] or 0)
    return None
