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
_LOOSE_HEADINGS = ("class", "target")  # These may be a school class, or a split.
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


def likely_column(
    path: Path, columns: list[Column], usual: int, images: list[str]
) -> Column | None:
    """The one good reading, or a refusal. None means the images' folders.

    `usual` is the label's place in the known layouts.
    """
    folders = Column(0, "", [posixpath.dirname(tidy_path(image)) for image in images])
    if headed := _headed(columns, _PERSON_HEADINGS):
        return _by_heading(path, headed, columns, folders)
    if all(column.is_other_data and any(column.cells) for column in columns) and folders.repeats:
        return None
    if all(column.heading and column.is_other_data for column in columns):
        raise _ambiguous(path, columns)
    columns = [column for column in columns if not column.is_other_data] or columns
    vague = _headed(columns, _VAGUE_HEADINGS)
    named = [column for column in vague if column.repeats]
    if len(named) == 1 and (finer := _finer_ids(columns, named[0])):
        _warn_of(path, finer[0])
    columns = named or columns
    columns = sorted(columns, key=lambda column: column.at != (vague[0].at if vague else usual))
    rivals = [column for column in columns if column.distinct > 1] or columns
    by_folder = [column for column in rivals if column.groups == folders.groups]
    if by_folder and (by_folder[0] is columns[0] or not columns[0].repeats):
        return by_folder[0]
    if columns[0].repeats:
        # A value for each image is then the row's number.
        rivals = [column for column in rivals if column.repeats]
    if others := [column for column in rivals if column.groups != rivals[0].groups]:
        # People outnumber cameras and ages, so the usual column stands if it has most values.
        most = all(column.distinct < rivals[0].distinct for column in others)
        if not (rivals[0].at == usual and rivals[0].repeats and most):
            raise _ambiguous(path, rivals)
        _warn_of(path, others[0])
    elif rivals[0].heading and not vague and folders.repeats and not by_folder:
        log.warning(
            "%s: the labels in %s part the images into other people than their folders do. If the "
            "folders are right, give a list of the paths alone.",
            *(path, rivals[0]),
        )
    if rivals[0] is not columns[0] and not rivals[0].repeats:
        raise _ambiguous(path, columns)  # One person's images, or one image of each.
    return rivals[0]


def _by_heading(path: Path, headed: list[Column], columns: list[Column], folders: Column) -> Column:
    rivals = [column for column in headed if column.distinct > 1] or headed
    best, heading = rivals[0], plain_heading(rivals[0].heading)
    if heading in _LOOSE_HEADINGS and best.groups != folders.groups:
        rivals += _finer_ids(columns, best)
    if others := [column for column in rivals if column.groups != best.groups]:
        if heading != "label":
            raise _ambiguous(path, rivals)
        _warn_of(path, others[0])
    return best


def _finer_ids(columns: list[Column], label: Column) -> list[Column]:
    """Ids and names that tell apart more people than `label` does."""
    headed = (each for each in columns if plain_heading(each.heading).endswith(_VAGUE_HEADINGS))
    return [column for column in headed if column.repeats and column.distinct > label.distinct]


def _warn_of(path: Path, rival: Column) -> None:
    log.warning(
        "%s: %s parts the images into other people than the labels do. If it is the right one, "
        "give it as --label-column.",
        *(path, rival),
    )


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
