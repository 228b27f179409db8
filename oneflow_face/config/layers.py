"""A config before it is resolved, in which each value remembers the layer that gave it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oneflow_face.config.keys import FIELDS, key_of, typed_value
from oneflow_face.config.older_keys import NO_EFFECT, ONLY_VALUE
from oneflow_face.config.overrides import COMMAND_LINE
from oneflow_face.errors import UserError


@dataclass(frozen=True)
class Layer:
    """The values from one source: a base file, a config file or the command line."""

    origin: str
    values: Mapping[str, Any]
    lines: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The lines of the file that name each key."""
    explicit: bool = True
    """False for values that nobody typed, which get no warning if they have no effect."""

    def where(self, spelling: str) -> str:
        lines = self.lines.get(spelling, ())
        return f"{self.origin}, line {lines[0]}" if len(lines) == 1 else self.origin


@dataclass(frozen=True)
class Entry:
    """One key's value, with the place that set it."""

    value: Any
    priority: int
    """The position of the entry's layer, from 0. The higher one wins."""
    spelling: str
    where: str
    explicit: bool

    @property
    def on_command_line(self) -> bool:
        return self.where == COMMAND_LINE

    @property
    def label(self) -> str:
        return f"{self.spelling} ({self.where})"


class LayeredConfig:
    """Holds each key's checked value from the highest layer that sets it.

    The layers are given lowest first. `unused` says, for each key without effect, why it has none.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.entries: dict[str, Entry] = {}
        self.unused: dict[str, str] = {}
        self._layers = [_entries_of(layer, priority) for priority, layer in enumerate(layers)]
        highest = {key: entry for entries in self._layers for key, entry in entries.items()}
        for key, entry in highest.items():
            if key in NO_EFFECT:
                _check_only_value(key, entry)
                self.unused[key] = NO_EFFECT[key]
            else:
                self.put(key, entry.value, entry)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        """Return the key's value, or its default."""
        if key in self.entries:
            return self.entries[key].value
        return None if FIELDS[key].is_required() else FIELDS[key].default

    def value_at(self, key: str, priority: int) -> Any:
        """Return the value that the key has if the layers above `priority` are left out."""
        for entries in reversed(self._layers[: priority + 1]):
            if entry := entries.get(key):
                return typed_value(key, entry.value, entry.label)
        return FIELDS[key].default

    def priority(self, key: str) -> int:
        return self.entries[key].priority if key in self.entries else -1

    def on_command_line(self, key: str) -> bool:
        return key in self.entries and self.entries[key].on_command_line

    def beats(self, key: str, other: str) -> bool:
        """Return whether `key` was set in a higher layer than `other`, which may be unset."""
        return self.priority(key) > self.priority(other)

    def put(self, key: str, value: Any, source: Entry) -> None:
        """Set a key as if the layer of `source` had set it."""
        self.entries[key] = replace(source, value=typed_value(key, value, source.label))

    def put_if_higher(self, key: str, value: Any, source: Entry) -> None:
        """Set a key like `put`, unless it is already set at the same or a higher layer."""
        if source.priority > self.priority(key):
            self.put(key, value, source)
        elif source.priority == self.priority(key) and value != self[key]:
            self.note_unused(source, f"{self.entries[key].spelling} is set too")

    def pop(self, key: str) -> Entry | None:
        return self.entries.pop(key, None)

    def drop(self, key: str, why: str) -> None:
        """Remove a key, and name it as having no effect."""
        if entry := self.pop(key):
            self.note_unused(entry, why)

    def note_unused(self, entry: Entry, why: str) -> None:
        if entry.explicit:
            self.unused.setdefault(entry.spelling, why)


def _entries_of(layer: Layer, priority: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, value in layer.values.items():
        spelling = str(name)
        entry = Entry(value, priority, spelling, layer.where(spelling), layer.explicit)
        key = key_of(spelling, entry.where)
        twin = entries.get(key)
        if twin and len({typed_value(key, one.value, one.label) for one in (twin, entry)}) > 1:
            raise UserError(
                f"{twin.label} and {entry.label} are one setting, with two values. Keep one."
            )
        entries[key] = entry
    return entries


def _check_only_value(key: str, entry: Entry) -> None:
    if key in ONLY_VALUE and str(entry.value).lower().removesuffix(".0") != str(ONLY_VALUE[key]):
        raise UserError(
            f"{entry.label} is {entry.value!r}, but {NO_EFFECT[key]}. "
            f"Set it to {ONLY_VALUE[key]!r}, or remove it."
        )
