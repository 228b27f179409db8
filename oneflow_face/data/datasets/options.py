"""How to read a source of images: the answers that its files cannot give."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from oneflow_face.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The options for reading a source. `cli/source_options.py` explains each of them."""

    source_prefix: str = "part-"
    root: str | Path | None = None
    label_column: str | None = None
    landmarks: str | Path | None = None
    person_depth: int | None = None
    shared_names: Literal["merge", "apart"] | None = None
    unlisted: Literal["keep", "drop"] | None = None
    max_missing: float = 0.01
    whole_images: bool = False
    suffix_length: int | None = None
    """Only parts whose numbers have this width are read. A config sets it."""
    labelled: bool = True
    """If labels are not needed, one image will do, and so will any folder with images in it."""
    scratch: Path | None = None
    """A file for the images that come out of containers, which outlives an interruption."""
    only_counting: bool = False
    """Whether only the labels are needed. The images may then be unreadable."""

    def __post_init__(self) -> None:
        if not 0 <= self.max_missing <= 1:
            raise UserError(f"--max-missing is {self.max_missing}. Give a share from 0 to 1.")
        for name, value in self.given().items():
            if value == "" and name != "source_prefix":  # As from a variable that is not set.
                raise UserError(f"{flag(name)} is empty. Fill it in, or leave it out.")

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, as JSON values."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {
            field.name: os.fspath(value) if isinstance(value, Path) else value
            for field, value in values
            if value != field.default
        }


DEFAULT_OPTIONS = SourceOptions()


def flag(name: str) -> str:
    """Return the command-line spelling of an option."""
    return "--" + name.replace("_", "-")


class UndecidedError(UserError):
    """A source can be read in more than one way, and the message names the option that decides."""


@contextmanager
def pointing_to_convert() -> Iterator[None]:
    """Add to an `UndecidedError` that its option belongs to `convert`, as `train` has none."""
    try:
        yield
    except UndecidedError as error:
        raise UserError(
            f"{error} Training has no such option: give it to `oneflow-face convert SOURCE DEST`, "
            "or to `oneflow-face pairs` for a validation set, and use what that writes."
        ) from None
