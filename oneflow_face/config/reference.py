"""Generating docs/settings.md from the schema. Run as a module, it rewrites that page."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from oneflow_face.config.older_keys import ALIASES, NO_EFFECT, ONLY_VALUE, OlderKeys
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings

PAGE = Path(__file__).resolve().parents[2] / "docs" / "settings.md"

_INTRODUCTION = f"""# Settings

This page lists every key. [Configuring a job](config.md) says how to set them. A dataset's
manifest is its `dataset.json`. {Mark.PATH.value}
`python -m oneflow_face.config.reference` writes this page from the schema.
"""
_TYPE_NAMES = {bool: "switch", int: "integer", float: "number", str: "text"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def page() -> str:
    blocks = [_INTRODUCTION]
    for section in reversed(Settings.__bases__):
        fields = section.model_fields.items()  # type: ignore[attr-defined]
        rows = [(f"`{key}`", _type(f), _default(f), _meaning(key, f)) for key, f in fields]
        blocks.append(_table(section.__doc__ or "", ("Key", "Type", "Default", "Meaning"), rows))
    older = [(f"`{key}`", _type(f), _meaning(key, f)) for key, f in OlderKeys.model_fields.items()]
    blocks.append(_table("Older keys", ("Key", "Type", "Meaning"), older))
    unused = [
        (", ".join(f"`{key}`" for key in keys), why) for why, keys in groupby(NO_EFFECT, _why)
    ]
    blocks.append(_table("Keys that have no effect", ("Key", "Why"), unused))
    return "\n".join(blocks)


def _table(title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _type(field: FieldInfo) -> str:
    bounds = [
        f"{sign} {getattr(bound, name)}"
        for bound in field.metadata
        for name, sign in _BOUNDS.items()
        if hasattr(bound, name)
    ]
    text = f"{_type_name(field.annotation)} {', '.join(bounds)}".strip()
    return text.replace("text", "path") if Mark.PATH in field.metadata else text


def _type_name(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(_type_name(one) for one in inner if one is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in inner)
    if origin is tuple:
        count = "" if inner[-1] is Ellipsis else f"{len(inner)} "
        items = get_args(inner[0]) or inner[:1]
        plurals = (_type_name(item) + ("" if item is str else "s") for item in items)
        return f"list of {count}{' or '.join(plurals)}"
    return _TYPE_NAMES[kind]


def _default(field: FieldInfo) -> str:
    if field.default is None:
        return "unset"
    return f"`{json.dumps(field.default) if isinstance(field.default, tuple) else field.default}`"


def _meaning(key: str, field: FieldInfo) -> str:
    aliases = ", ".join(f"`{alias}`" for alias, target in ALIASES.items() if target == key)
    marks = [m.value for m in field.metadata if isinstance(m, Mark) and m is not Mark.PATH]
    return " ".join([*str(field.description).split(), *marks]) + (
        f" Also {aliases}." if aliases else ""
    )


def _why(key: str) -> str:
    only = f"; any value but `{ONLY_VALUE[key]}` is refused" if key in ONLY_VALUE else ""
    return NO_EFFECT[key] + only


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
