"""From a CONFIG argument and its overrides to checked settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oneflow_face.config.draft import Draft, Level
from oneflow_face.config.flat_file import flat_levels, merged, mind_older_mobilefacenet
from oneflow_face.config.json_file import saved_level
from oneflow_face.config.legacy import arcface_torch
from oneflow_face.config.legacy.table_file import (
    TABLES,
    choose_rows,
    is_table_file,
    share_validation_batch,
)
from oneflow_face.config.overrides import COMMAND_LINE, parse_overrides
from oneflow_face.config.presets import find_config
from oneflow_face.config.python_file import PythonFile, run_file
from oneflow_face.config.resolve import resolve
from oneflow_face.config.settings import Settings
from oneflow_face.config.values import typed_value


def load_settings(
    config: str | Path, overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Settings:
    """Read a .py file, a run's config.json or a preset, and apply the overrides.

    A sequence of overrides holds command-line words. Any mistake raises UserError.
    """
    path = find_config(config)
    typed = parse_overrides(overrides)
    if path.suffix.lower() == ".json":
        return _from_json(path, typed)
    file = run_file(path)
    return _from_table(file, typed) if is_table_file(file) else _from_flat(file, typed)


def _from_json(path: Path, typed: dict[str, Any]) -> Settings:
    resuming = bool(typed_value("resume", typed.get("resume"), f"resume ({COMMAND_LINE})"))
    return resolve(Draft([saved_level(path, resuming), Level(COMMAND_LINE, typed)]), str(path))


def _from_table(file: PythonFile, typed: dict[str, Any]) -> Settings:
    choice = choose_rows(file, typed)
    rest = {key: value for key, value in typed.items() if key not in TABLES}
    draft = Draft([*choice.levels, Level(COMMAND_LINE, rest)])
    share_validation_batch(draft)
    return resolve(draft, str(file.path), choice.run_name)


def _from_flat(file: PythonFile, typed: dict[str, Any]) -> Settings:
    levels = flat_levels(file, typed)
    if arcface_torch.is_its_file(values := merged(levels)):
        implied = Level(str(file.path), arcface_torch.implied(values | typed), by_hand=False)
        draft = Draft([implied, *levels, Level(COMMAND_LINE, typed)])
        arcface_torch.mind_adamw(draft)
        # Its files often differ in nothing that the usual name of a run holds.
        return resolve(draft, str(file.path), file.path.stem)
    draft = Draft([*levels, Level(COMMAND_LINE, typed)])
    mind_older_mobilefacenet(draft, levels)
    return resolve(draft, str(file.path))
