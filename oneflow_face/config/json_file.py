"""The config.json of a run folder: resolved settings and a `format_version`."""

import json
import logging
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from oneflow_face.config.layers import Layer
from oneflow_face.config.python_file import MAX_BYTES
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings, unknown_address
from oneflow_face.errors import UserError
from oneflow_face.system.local_copy import origin_of
from oneflow_face.system.text import read_text
from oneflow_face.system.urls import is_url

log = logging.getLogger(__name__)

FILE_NAME = "config.json"
FORMAT_VERSION = 1
_SIGNS_OF_A_RUN = (".lock", "checkpoints", "train.log")
_OLD_UNKNOWN_ADDRESS = "not in node_ips"  # Saved runs that torchrun or Slurm started may hold it.


def saved_text(settings: Settings) -> str:
    saved = {"format_version": FORMAT_VERSION, **settings.model_dump(mode="json")}
    return json.dumps(saved, indent=2) + "\n"


def read_saved(path: Path) -> dict[str, Any]:
    """Return the values of a config.json. One that a person wrote may lack `format_version`."""
    try:
        values = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct or restore it.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no JSON object of settings. Give a run's config.json.")
    if (version := values.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version!r}, and this program reads {FORMAT_VERSION}. "
            "Use the version of oneflow-face that wrote it."
        )
    if isinstance(addresses := values.get("node_ips"), list):
        values["node_ips"] = [
            unknown_address(node) if address == _OLD_UNKNOWN_ADDRESS else address
            for node, address in enumerate(addresses)
        ]
    return values


def saved_layer(path: Path, resuming: bool, typed: Container[str]) -> Layer:
    """Return the saved settings as a layer, without those that applied to one start only."""
    values = read_saved(path)
    explicit = values.pop("format_version", None) is None
    if not explicit:
        for key in Settings.marked(Mark.ONE_START):
            # A run that is repeated stops where the first did.
            if resuming or key != "max_steps":
                values.pop(key, None)
        if "output" not in typed:
            _follow_run_folder(path, values)
    return Layer(str(path), values, explicit=explicit)


def _follow_run_folder(path: Path, values: dict[str, Any]) -> None:
    """Point `output` at the folder that holds the file, if the run was copied or moved.

    Any sign of a run is enough here, as a partial copy must never go on in the original's folder.
    """
    folder = path.parent
    if path.name == FILE_NAME and is_url(url := origin_of(folder.absolute())):
        values["output"] = url
        return
    if path.name != FILE_NAME or not any((folder / name).exists() for name in _SIGNS_OF_A_RUN):
        return
    if os.path.realpath(saved := str(values.get("output"))) != os.path.realpath(folder):
        log.warning("%s was written in %s. The run folder is now %s.", path, saved, folder)
        values["output"] = str(folder)
    if is_url(str(values.get("output"))):  # Version 0.1 took a URL for a local folder's name.
        values["output"] = str(folder.absolute())
