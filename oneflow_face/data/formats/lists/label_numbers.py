"""Turning a source's labels, as they are written, into class numbers."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from oneflow_face.data.formats.image_folder import natural_order
from oneflow_face.data.formats.labels import MAX_LABEL, checked_label
from oneflow_face.data.formats.lists.table import Table, parse_number
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:[.,]0*)?")


def number_labels(
    path: Path, first_rows: dict[str, int], locate: Callable[[int], str], *, merge_zeros: bool
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the class number of each label in `first_rows`, and any names of those classes.

    Labels that are all numbers stand for themselves. Otherwise all of them are names.
    Numbers that differ in their leading zeros, such as 007 and 7, are names too, unless
    `merge_zeros` makes them one number. `locate` says where a label's first row is.
    """
    numbers = [number for text in first_rows if (number := parse_number(text)) is not None]
    if len(numbers) == len(first_rows):
        ids = [match[1] for text in first_rows if (match := _WHOLE_NUMBER.fullmatch(text))]
        if len(ids) == len(numbers) and max(numbers) > MAX_LABEL:
            log.info("%s: the labels are too large for class numbers, so they are names.", path)
            return _number_names(ids)  # As text, since a float holds only 15 digits.
        if len({text.lstrip("0") for text in ids}) < len(set(ids)) and not merge_zeros:
            return _number_names([_WHOLE_NUMBER.sub(r"\1", text) for text in first_rows])
        places = map(locate, first_rows.values())
        return np.array(list(map(checked_label, numbers, places)), np.int32), {}
    if len(numbers) > len(first_rows) / 2:
        word = next(text for text in first_rows if parse_number(text) is None)
        raise UserError(
            f"{locate(first_rows[word])}: the label {word!r} is not a number, as most of "
            "the others are. Correct it, or remove the row."
        )
    if numbers:
        log.info("%s mixes numbers and names as labels, so all are names.", path)
    return _number_names(list(map(Table.spelling, first_rows)))


def _number_names(spelt: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    labels = {name: label for label, name in enumerate(natural_order(set(spelt)))}
    return np.array([labels[name] for name in spelt], np.int32), dict(enumerate(labels))
