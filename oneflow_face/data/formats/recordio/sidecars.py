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


def read_offsets(path: Path) -> np.ndarray:
    """The offsets in an `.idx`, whose lines are a key and an offset."""
    try:
        # NumPy streams the usual form at C speed, and warns of anything odd.
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("error")
            # A stray file with no line ends would be read whole, as one line.
            lines = iter(partial(file.readline, _LINE_BYTES), b"")
            table = np.loadtxt(lines, np.int64, ndmin=2)
        if table.shape[1] == 2:
            return table[:, 1].copy()
    except (ValueError, OverflowError, Warning):
        pass
    offsets = array("q")
    for row, (line, cells) in enumerate(read_rows(path)):
        numbers = [parse_number(cell) for cell in cells]
        if row == 0 and all(number is None for number in numbers):
            continue
        offset = numbers[1] if len(numbers) == 2 and numbers[0] is not None else None
        if offset is None or not 0 <= offset < 2**53 or offset % 1:
            raise UserError(
                f"{path}, line {line}: found {' '.join(cells)[:100]!r}, not a key and an offset. "
                "Copy the file again, or remove it: the .rec can be read without it."
            )
        offsets.append(int(offset))
    return np.asarray(offsets)


def read_class_count(path: Path) -> int | None:
    """The first of `classes,height,width` in a `property` file, if it has such a line."""
    for line in read_text(path, _PROPERTY_BYTES).splitlines():
        numbers = [parse_number(cell) for cell in re.findall(r'[^\s,;"]+', line)]
        if len(numbers) == 3 and all(n is not None and 0 <= n < 2**53 for n in numbers):
            return int(numbers[0] or 0)
    return None
