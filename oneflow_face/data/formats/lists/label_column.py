"""Which column of a list says who is in the image: by option, by heading, or by its values."""

import logging
import posixpath
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from oneflow_face.data.formats.lists.table import parse_number, plain_heading, tidy_path
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

# In order of preference, where a header has several.
_PERSON_HEADINGS = (
    *("label", "class", "classid", "identity", "identityid", "personid", "person"),
    *("subjectid", "subject", "labels", "labelid", "target", "pid", "personname"),
    *("identityname", "subjectname", "classname", "labelname"),
)
_VAGUE_HEADINGS = ("name", "id")  # These may be the image's own.
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "gallery", "probe"}


@dataclass(frozen=True)
class Column:
    """A column's cells in a list's first rows."""

    at: int
    heading: str
    cells: list[str]

    def __str__(self) -> str:
        return f"column {self.at + 1}" + (f" ({self.heading[:50]})" if self.heading else "")

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """Equal for two columns that part the images into the same people."""
        numbers: dict[str, int] = {}
        return tuple(numbers.setdefault(cell, len(numbers)) for cell in self.cells)

    @cached_property
    def distinct(self) -> int:
        return len(set(self.cells))

    @property
    def repeats(self) -> bool:
        """As labels do: there are several values, but fewer than images."""
        return 1 < self.distinct < len(self.cells)

    @property
    def is_other_data(self) -> bool:
        """Whether it holds the names of splits, or measurements."""
        values = set(map(str.lower, self.cells)) - {""}
        fractions = sum(bool((parse_number(value) or 0) % 1) for value in values)
        return values <= _SPLITS or fractions > len(values) / 2


def named_column(path: Path, columns: list[Column], wanted: str) -> Column:
    """The column that `--label-column` gives by its number from 1, or by its heading."""
    found = [column for column in columns if str(column.at + 1) == wanted.strip()] or [
        column
        for column in columns
        if column.heading and plain_heading(column.heading) == plain_heading(wanted)
    ]
    if len(found) != 1:
        raise UserError(
            f"--label-column {wanted} does not pick one column of {path}. Beside the path it has "
            f"{_listed(columns) or 'none'}. Give a heading, or a number from 1."
        )
    return found[0]


def likely_column(path: Path, columns: list[Column], usual: int, images: list[str]) -> Column:
    """The one good reading, or a refusal. `usual` is the label's place in the known layouts."""
    if headed := _headed(columns, _PERSON_HEADINGS):
        rivals = [column for column in headed if column.distinct > 1] or headed
        others = [column for column in rivals if column.groups != rivals[0].groups]
        if others and plain_heading(rivals[0].heading) != "label":
            raise _ambiguous(path, rivals)
        if others:
            log.warning(
                "%s: %s parts the images into other people than the labels do. If it is the right "
                "one, give it as --label-column.",
                *(path, others[0]),
            )
        return rivals[0]

    if all(column.heading and column.is_other_data for column in columns):
        raise _ambiguous(path, columns)
    columns = [column for column in columns if not column.is_other_data] or columns
    vague = _headed(columns, _VAGUE_HEADINGS)
    columns = [column for column in vague if column.repeats] or columns
    columns = sorted(columns, key=lambda column: column.at != (vague[0].at if vague else usual))
    rivals = [column for column in columns if column.distinct > 1] or columns
    folders = Column(0, "", [posixpath.dirname(tidy_path(image)) for image in images])
    by_folder = [column for column in rivals if column.groups == folders.groups]
    if by_folder and (by_folder[0] is columns[0] or not columns[0].repeats):
        return by_folder[0]
    if columns[0].repeats:
        # A value for each image is then the row's number.
        rivals = [column for column in rivals if column.repeats]
    if any(column.groups != rivals[0].groups for column in rivals):
        raise _ambiguous(path, rivals)
    if rivals[0] is not columns[0] and not rivals[0].repeats:
        raise _ambiguous(path, columns)  # One person's images, or one image of each.
    return rivals[0]


def _headed(columns: list[Column], headings: tuple[str, ...]) -> list[Column]:
    return [each for name in headings for each in columns if plain_heading(each.heading) == name]


def _ambiguous(path: Path, columns: list[Column]) -> UserError:
    return UserError(
        f"{path}: the label could be {_listed(columns)}. Say which with --label-column, by heading "
        f"or number. To train, first run `oneflow-face convert {path} DEST --label-column N`; or "
        "give the list a header that calls that column `label`."
    )


def _listed(columns: list[Column]) -> str:
    return " or ".join(f"{column}, like {column.cells[0][:50]!r}," for column in columns[:6])[:-1]
