"""What every section of the settings can do: check itself, change, and say which keys it marks."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from oneflow_face.errors import UserError

SectionT = TypeVar("SectionT", bound="Section")


class Mark(Enum):
    """A fact about a key, written on its field: `Annotated[str, Mark.PATH]`.

    Its value is what the reference says of such a key.
    """

    PATH = "A leading `~` is the home folder."
    WRITTEN = "It cannot be a URL."
    SECRET = "Reports and trackers show no password in it."
    LOCAL = "It may differ between nodes."
    FIXED = "It cannot change on resuming."
    ONE_START = "A resumed run does not take it from `config.json`."


class Section(BaseModel):
    """A group of settings. Its docstring is its heading in the reference."""

    model_config = ConfigDict(
        frozen=True,
        hide_input_in_errors=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @classmethod
    def marked(cls, mark: Mark) -> tuple[str, ...]:
        return tuple(key for key, field in cls.model_fields.items() if mark in field.metadata)

    @classmethod
    def checked(cls: type[SectionT], values: Mapping[str, Any], preface: str = "") -> SectionT:
        """Like the constructor, for values that a user gave: a mistake is a UserError."""
        try:
            return cls(**values)
        except ValidationError as error:
            found = [
                ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
                for each in error.errors()
            ]
            raise UserError(preface + "\n".join(found)) from None

    def changed(self: SectionT, **changes: Any) -> SectionT:
        """A checked copy. What follows from a change comes with it, such as a loss's numbers."""
        return self.checked(dict(self) | self._implied(changes) | changes)

    def secrets(self) -> dict[str, str]:
        """What the ranks need in their environment, because no dump of the settings holds it."""
        return {}

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values that follow from those given. A section adds its own to those of `super()`."""
        return {}

    def _problems(self) -> Iterator[str]:
        """A sentence for each disagreement. A section adds its own to those of `super()`."""
        yield from ()

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        return cls._implied(given) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _agree(self: SectionT) -> SectionT:
        if found := list(self._problems()):
            raise ValueError("\n".join(found))
        return self
