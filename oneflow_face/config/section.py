"""The base class of the settings' sections, and the marks that their keys can carry."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from oneflow_face.errors import UserError

SectionT = TypeVar("SectionT", bound="Section")


class Mark(Enum):
    """A fact about a key, written on its field: `Annotated[str, Mark.PATH]`.

    A mark's value is the sentence that docs/settings.md has for such a key.
    """

    PATH = "A path may start with `~`."
    WRITTEN = "It cannot be a URL."
    SECRET = "Reports and trackers show no password in it."
    LOCAL = "It may differ between nodes."
    FIXED = "It cannot change on resuming."
    ONE_START = "Resuming does not take it from `config.json`."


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
        """Build a section from a user's values, and raise UserError for a mistake."""
        try:
            return cls(**values)
        except ValidationError as error:
            found = [
                ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
                for each in error.errors()
            ]
            raise UserError(preface + "\n".join(found)) from None

    def changed(self: SectionT, **changes: Any) -> SectionT:
        """Return a checked copy with the changes and what they imply, such as a loss's margins."""
        return self.checked(dict(self) | self._implied(changes) | changes)

    def secrets(self) -> dict[str, str]:
        """Return the environment variables that carry secrets, which no dump of settings holds."""
        return {}

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that follow from the given ones. A section extends `super()`'s."""
        return {}

    def _problems(self) -> Iterator[str]:
        """Yield a message for each conflict between keys. A section extends `super()`'s."""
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
