"""Command-line words as settings: `key=value`, `--key value`, `--key=value`, `--switch`."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from oneflow_face.config.keys import is_known, is_switch, key_of
from oneflow_face.config.older_keys import NO_EFFECT
from oneflow_face.config.secrets import redacted
from oneflow_face.errors import UserError

COMMAND_LINE = "command line"

_STARTS_A_SETTING = re.compile(r"--?[A-Za-z]|[A-Za-z][\w-]*=")


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by the spelling that was typed. A key's last value wins."""
    if isinstance(overrides, Mapping):
        pairs = [(_spelling(name), value) for name, value in overrides.items()]
    else:
        words, pairs = deque(overrides), []
        while words:
            pairs.append(_take_setting(words))
    return dict({key_of(name, COMMAND_LINE): (name, value) for name, value in pairs}.values())


def _spelling(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _take_setting(words: deque[str]) -> tuple[str, Any]:
    word = words.popleft()
    name, equals, value = word.partition("=")
    spelling = _spelling(name)
    if not spelling or ":" in name or not (equals or word.startswith("-")):
        raise UserError(
            f"{redacted(word)!r} on the command line is not a setting. Write key=value or "
            "--key value, with commas and no spaces in lists."
        )
    if equals:
        return spelling, value
    negated = spelling.removeprefix("no_")
    if negated != spelling and is_known(negated) and _may_stand_alone(negated):
        return negated, False
    if _may_stand_alone(spelling):
        has_value = words and not _STARTS_A_SETTING.match(words[0])
        return spelling, words.popleft() if has_value else True
    if not words or words[0].startswith("--"):
        raise UserError(f"{word} on the command line has no value. Write {word} VALUE.")
    return spelling, words.popleft()


def _may_stand_alone(spelling: str) -> bool:
    key = key_of(spelling, COMMAND_LINE)
    return key in NO_EFFECT or is_switch(key)
