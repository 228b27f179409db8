"""Finding the file that a CONFIG argument names: a path, a run folder or a preset."""

import logging
import os
from difflib import get_close_matches
from pathlib import Path

from oneflow_face.config.secrets import redacted
from oneflow_face.errors import UserError
from oneflow_face.system.local_copy import local_file
from oneflow_face.system.urls import as_url, is_url

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel holds the checkout's configs/ as the package oneflow_face.presets.
FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.py"))


def find_config(config: str | Path) -> Path:
    """Return the first that exists: the file itself, a preset, CONFIG.py, a run's config.json."""
    if is_url(config):  # Only settings are fetched, as a .py file would be run.
        url = as_url(config)
        return local_file(url if url.endswith(".json") else f"{url}/config.json")
    path = Path(os.path.expanduser(config))  # noqa: PTH111 (Path's raises on an unknown user)
    name = path.name.removesuffix(".py")
    names = preset_names()
    candidates = [path, Path(f"{path}.py"), path / "config.json"]
    if name in names and str(config) == path.name and not path.suffix:
        candidates.insert(1, FOLDER / f"{name}.py")
    elif name in names and path.parent == Path("configs"):
        candidates.append(FOLDER / f"{name}.py")
    for candidate in candidates:
        if os.path.exists(candidate) and not candidate.is_dir():  # noqa: PTH110 (never raises)
            if path.parent == Path("configs") and candidate.parent == FOLDER:
                log.warning("There is no %s here, so the built-in preset %s is used.", path, name)
            return candidate
    nearest = "".join(f" Did you mean {near}?" for near in get_close_matches(name, names, 1))
    raise UserError(
        f"{redacted(str(config))!r} is not a config file, a run folder or a preset.{nearest} "
        f"The presets are {', '.join(names)}."
    )
