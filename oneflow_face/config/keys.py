"""Recognising a key's name and checking its value, from a file or from the command line."""

import ast
import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from oneflow_face.config.foreign_names import FOREIGN_NAMES
from oneflow_face.config.older_keys import ALIASES, MEANS_DEFAULT, NO_EFFECT, OlderKeys
from oneflow_face.config.secrets import MONGO_PASSWORD, redacted
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.system.destination import local_path
from oneflow_face.system.urls import as_url, is_url

FIELDS = Settings.model_fields | OlderKeys.model_fields

_MAY_BE_URLS = {"val_targets", *(key for key in FIELDS if Mark.PATH in FIELDS[key].metadata)}
_BOOLEANS = dict.fromkeys(("yes", "true", "t", "y", "on", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "off", "0"), False
)


def is_known(spelling: str) -> bool:
    return spelling in FIELDS or spelling in ALIASES or spelling in NO_EFFECT


def key_of(spelling: str, where: str) -> str:
    """Return the key that a spelling stands for. Refuse an unknown one, naming the nearest."""
    if is_known(spelling):
        return ALIASES.get(spelling, spelling)
    shown = redacted(spelling)[:80]
    raise UserError(f"Unknown setting {shown!r} ({where}). {_advice(shown.lower())}")


def _advice(spelling: str) -> str:
    if "passw" in spelling:
        return f"MongoDB's password is taken from the environment variable {MONGO_PASSWORD}."
    names = {name: name for name in (*FIELDS, *ALIASES, *NO_EFFECT)} | FOREIGN_NAMES
    # Another trainer's name is a good guide only if it is nearly exact.
    nearest = get_close_matches(spelling, names, 1, 0.8) or get_close_matches(
        spelling, [name for name in names if name not in FOREIGN_NAMES], 1, 0.5
    )
    return f"Did you mean {names[nearest[0]]}?" if nearest else "docs/settings.md lists them all."


def is_switch(key: str) -> bool:
    return bool in _kinds(FIELDS[key].annotation)


def typed_value(key: str, given: Any, label: str) -> Any:
    """Convert a value to the key's type and check it. An error starts with `label`."""
    field = FIELDS[key]
    try:
        value = _converted(_plain(given), field.annotation)
        if value in MEANS_DEFAULT.get(key, ()):
            return field.default
        if isinstance(value, str) and Mark.PATH in field.metadata:
            value = os.path.expanduser(value)  # noqa: PTH111 (Path would also respell the rest)
        if isinstance(value, str) and Mark.WRITTEN in field.metadata:
            local_path(value)
        for name in value if isinstance(value, tuple) else [value]:
            if key in _MAY_BE_URLS and isinstance(name, str) and is_url(name):
                as_url(name)
        if key == "output" and value and is_url(value):
            value = as_url(value)
        return _adapter(key).validate_python(value)
    except UserError as error:
        raise UserError(f"{label}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = "it has too few items" if first["type"] == "missing" else first["msg"]
    except ValueError as error:
        problem = str(error)
    problem = problem.replace("Input should", "it should").replace("Tuple should", "it should")
    raise UserError(f"{label} is {reprlib.repr(redacted(given))}, but {problem}.")


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(FIELDS[key].rebuild_annotation(), config=ConfigDict(allow_inf_nan=False))


def _kinds(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _plain(value: Any) -> Any:
    """Convert paths, ranges and NumPy values to Python's built-in types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "dtype") and hasattr(value, "tolist") else value


def _converted(value: Any, annotation: Any) -> Any:
    kinds = _kinds(annotation)
    kind = kinds[0]
    unset = value is None or (isinstance(value, str) and value.strip() in ("", "None"))
    if unset and NoneType in kinds:
        return None
    if get_origin(kind) is tuple:
        if isinstance(value, Mapping) and get_args(kind)[0] == float | str:
            value = [f"{name}:{number}" for name, number in value.items()]
        items = [] if unset else _items(value)
        return tuple(_converted(_plain(item), get_args(kind)[0]) for item in items)
    if kind is bool and str in kinds:
        return False if unset else _BOOLEANS.get(str(value).lower(), _text(value))
    if kind is bool:
        words = [word for each in kinds for word in get_args(each)]
        if (word := str(_text(value)).strip().lower()) not in (*_BOOLEANS, *words):
            others = "".join(f"{each}, " for each in words)
            raise ValueError(f"it should be {others}true or false (or yes, no, 1, 0)")
        return _BOOLEANS.get(word, word)
    return _text(value) if kind is str or get_origin(kind) is Literal else _number(value)


def _text(value: Any) -> Any:
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it should hold no zero byte")
    if isinstance(value, str) and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if not isinstance(value, str):
        return value
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return value


def _items(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    text = value.strip()
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1]
    # Quoted items may hold commas. Bare ones keep their spelling, so 1e5 can name a folder.
    if text.lstrip().startswith(("'", '"')):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(f"[{text}]"))
    return [item.strip() for item in text.split(",") if item.strip()]
