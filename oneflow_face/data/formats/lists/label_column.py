"""The column of a list that says who is in the image.

It is the one that `--label-column` gives, that a known heading names, or the only one that there
can be. The values may show that this reading makes no sense, but they never choose a column.
"""

from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, dirname

from oneflow_face.data.formats.lists.table import parse_number, plain_heading
from oneflow_face.errors import UserError

FOLDER = "folder"
"""The value of `--label-column` that makes the name of each image's folder its label."""

_PERSON_HEADINGS = tuple(
    "label classid identity identityid personid person subjectid subject labels labelid pid "  # noqa: SIM905
    "personname identityname subjectname classname labelname".split()
)
# These count only without one of the above: they may mean a school class, or the image itself.
_VAGUE_HEADINGS = ("name", "class", "target", "id")
_QUOTES = "If these are the words of one name, put it in quotes"
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "gallery", "probe"}


@dataclass(frozen=True)
class Column:
    """A column's cells in a list's first rows."""

    at: int
    heading: str
    cells: list[str]

    def __str__(self) -> str:
        return f"column {self.at + 1}" + (f" ({self.heading[:50]})" if self.heading else "")


def named_column(path: Path, columns: list[Column], wanted: str) -> Column | None:
    """Return the column that `--label-column` gives, or None for the images' folders."""
    found = [column for column in columns if str(column.at + 1) == wanted.strip()] or [
        column for column in _headed(columns, (plain_heading(wanted),)) if column.heading
    ]
    if len(found) == 1:
        return found[0]
    if not found and plain_heading(wanted) == FOLDER:
        return None
    raise UserError(
        f"--label-column {wanted} does not pick one column of {path}. Beside the path it has "
        f"{_listed(columns) or 'none'}. Give a heading, a number from 1, or `{FOLDER}`."
    )


def person_columns(columns: list[Column]) -> list[Column]:
    """Return the columns whose headings can only mean a person, the surest first."""
    return _headed(columns, _PERSON_HEADINGS)


def default_column(
    path: Path, columns: list[Column], in_layout: list[Column], images: list[str]
) -> tuple[Column, list[Column]]:
    """Return the label's column, and the others that must then tell the same people apart.

    `in_layout` are the columns in which the list's layout allows the label.
    """
    if headed := person_columns(columns):
        return headed[0], headed[1:]
    vague = _headed(columns, _VAGUE_HEADINGS)
    if not vague and len(in_layout) != 1:
        raise undecided(path, f"the label could be {_listed(in_layout or columns)}. {_QUOTES}")
    label = (vague or in_layout)[0]
    if problem := _why_not_people(label.cells, list(map(dirname, images))):
        raise undecided(path, f"{_listed([label])}, may not say who is in the image, as {problem}")
    return label, [
        column
        for column in columns
        if column is not label
        and plain_heading(column.heading).endswith(_VAGUE_HEADINGS)
        and len(set(column.cells)) < len(images)
    ]


def undecided(path: Path, problem: str) -> UserError:
    return UserError(
        f"{path}: {problem}. Say where the labels are with --label-column: a heading, a number "
        f"from 1, or `{FOLDER}` for the name of each image's folder. Or give the list a header "
        "that calls one column `label`, and no other column a person's heading. To train, first "
        f"run `oneflow-face convert {path} DEST --label-column N`."
    )


def _why_not_people(labels: list[str], folders: list[str]) -> str | None:
    values = set(labels) - {""}
    numbers = [parse_number(value) for value in values]
    if values and set(map(str.lower, values)) <= _SPLITS:
        return "it names splits"
    if sum(bool((number or 0) % 1) for number in numbers) > len(values) / 2:
        return "it holds fractions"
    # train/Ann and val/Ann are two folders of one person.
    if "" in labels or _agree(labels, folders) or _agree(labels, list(map(basename, folders))):
        return None
    cells = {(label, folder) for label, folder in zip(labels, folders, strict=True) if folder}
    places = len({folder for _, folder in cells})
    # A few images may have been relabelled without being moved, but an age cuts across folders.
    are_splits = {basename(folder).lower() for folder in folders} <= _SPLITS
    cuts_across = len(cells) > max(1.5 * places, 1.1 * len(values)) and not are_splits
    if places > len(values) or (places > 1 and cuts_across):
        return f"it has {len(values):,} different values for images in {places:,} folders"
    # One folder of images with a name each is a gallery.
    could_name_images = None not in numbers or (places > 1 and set(numbers) == {None})
    if len(values) == len(labels) > 2 and could_name_images:
        return "it gives each image a value of its own"
    return None


def _agree(first: list[str], second: list[str]) -> bool:
    """Tell whether two columns part the images into the same groups."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _headed(columns: list[Column], headings: tuple[str, ...]) -> list[Column]:
    return [each for name in headings for each in columns if plain_heading(each.heading) == name]


def _listed(columns: list[Column]) -> str:
    return ", or ".join(
        f"{column}, like {column.cells[0][:50]!r}" if column.cells else str(column)
        for column in columns[:6]
    )
