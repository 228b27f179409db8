"""The names in a dataset folder, and `dataset.json`, which records how it was made."""

import json
from pathlib import Path
from typing import Any

from oneflow_face.errors import UserError
from oneflow_face.system import atomic

MANIFEST = "dataset.json"
NAME_MAP = "classes.csv"
SKIPPED = "skipped.csv"
SUCCESS = "_SUCCESS"
SPLITS = ("train", "val", "test")

_FORMAT = "oneflow-face dataset"
_VERSION = 1
_MAX_BYTES = 16 << 20


def write_manifest(root: Path, facts: dict[str, Any]) -> None:
    manifest = {"format": _FORMAT, "version": _VERSION, **facts}
    atomic.write_text(root / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def read_dataset_manifest(root: Path) -> dict[str, Any]:
    """The manifest, or nothing for a folder that another program wrote."""
    try:
        with (root / MANIFEST).open("rb") as file:
            manifest = json.loads(file.read(_MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return {}
    if manifest.get("version") != _VERSION:
        raise UserError(
            f"{root / MANIFEST} has version {manifest.get('version')}, and this release reads "
            f"version {_VERSION}. Upgrade oneflow-face, or convert the dataset again."
        )
    return manifest
