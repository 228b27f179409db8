"""The config.json of a run folder: resolved settings and a `format_version`."""

import json
from pathlib import Path

from oneflow_face.config.draft import Level
from oneflow_face.config.python_file import MAX_BYTES
from oneflow_face.errors import UserError
from oneflow_face.system.text import read_text

FORMAT_VERSION = 1


def saved_level(path: Path, resuming: bool) -> Level:
    """The saved settings, less those that were orders for one invocation."""
    try:
        values = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct or restore it.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no JSON object of settings. Give a run's config.json.")
    by_hand = "format_version" not in values
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version!r}, and this program reads {FORMAT_VERSION}. "
            "Use the version of oneflow-face that wrote it."
        )
    if not by_hand:
        for key in ("overwrite", "resume", *(["max_steps"] if resuming else [])):
            values.pop(key, None)
    return Level(str(path), values, by_hand=by_hand)
