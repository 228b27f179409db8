"""Five landmarks for each image, as columns of a table."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.table import SPACES, parse_number, read_table, tidy_path
from oneflow_face.errors import UserError

COORDINATES = 10

_NUMBERED = re.compile(r"(?:p|pt|point|lm|lmk|kp|landmark)?(?:([xy])(\d)|(\d)([xy]))")


def read_landmarks(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's `landmark_key` and x1, y1, ... x5, y5."""
    delimiter, rows = read_table(path)
    columns: list[int] = []
    for row, (line, cells) in enumerate(rows):
        if columns:
            cells = _path_rejoined(cells) if delimiter == SPACES and min(columns) <= 1 else cells
            yield _by_header(cells, columns, f"{path}, line {line}")
            continue
        if row <= 1 and (columns := point_columns(cells)):
            continue
        numbers: list[float] = []
        while len(cells) > 1 and (number := parse_number(cells[-1])) is not None:
            numbers.insert(0, number)
            cells.pop()
        if len(numbers) in (COORDINATES, COORDINATES + 1):  # A score may follow them.
            yield landmark_key(" ".join(cells)), numbers[:COORDINATES]
        elif numbers or row > 1:  # CelebA starts with a count and then a header.
            raise UserError(
                f"{path}, line {line}: found {len(numbers)} numbers at its end. Each line needs "
                "an image's path, then x1 y1 ... x5 y5; or add a header with those names."
            )


def _path_rejoined(words: list[str]) -> list[str]:
    """A leading path with spaces ends at its suffix, or else before the first number."""
    if parse_number(words[0]) is not None:
        return words
    ends = chain(
        (at + 1 for at, word in enumerate(words) if is_image_name(word)),
        (at for at, word in enumerate(words) if parse_number(word) is not None),
    )
    end = next(ends, 1)
    return [" ".join(words[:end]), *words[end:]]


def _by_header(cells: list[str], columns: list[int], where: str) -> tuple[str, list[float]]:
    if min(columns) == 0 and len(cells) > COORDINATES and parse_number(cells[0]) is None:
        columns = [column + 1 for column in columns]  # The path has no heading.
    points = points_in(cells, columns, where)
    rest = [cell for at, cell in enumerate(cells) if at not in columns] or [""]
    return landmark_key(next(filter(is_image_name, rest), rest[0])), points


def point_columns(header: list[str]) -> list[int]:
    """The columns of x1, y1, ... x5, y5, if the header names exactly those; else none."""
    found = []
    for column, cell in enumerate(header):
        if match := _NUMBERED.fullmatch(re.sub("[ _-]", "", cell.lower())):
            found.append((match[2] or match[3], match[1] or match[4], column))
    found.sort()
    distinct = len({number for number, _, _ in found}) == COORDINATES // 2
    is_whole = distinct and [axis for _, axis, _ in found] == ["x", "y"] * (COORDINATES // 2)
    return [column for _, _, column in found] if is_whole else []


def points_in(cells: list[str], columns: list[int], where: str) -> list[float]:
    points = []
    for column in columns:
        cell = cells[column] if column < len(cells) else ""
        if (number := parse_number(cell)) is None:
            raise UserError(
                f"{where}: found {cell[:50]!r} where the header has a landmark. Give a number, "
                "or remove the line."
            )
        points.append(number)
    return points


def landmark_key(image: str) -> str:
    """A relative path without its suffix, which VGGFace2's landmark files leave out."""
    # macOS stores accents apart from their letters, and other systems do not.
    image = unicodedata.normalize("NFC", tidy_path(image))
    return image.rpartition(".")[0] if is_image_name(image) else image
