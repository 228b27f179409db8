"""Importing a user's `module:function`, and naming their line when it fails."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from oneflow_face.errors import UserError

FUNCTION_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def import_function(key: str, name: str) -> Any:
    """Import the function `name`. Errors mention `key`, the setting that holds the name."""
    fault = f"cannot be imported from {Path.cwd()} or the installed packages"
    with working_folder_importable(), blamed(key, name, fault):
        return resolve_name(name)


@contextmanager
def blamed(key: str, name: str, fault: str) -> Iterator[None]:
    """Turn any failure into a `UserError` that names the last line reached in the user's module."""
    try:
        yield
    except Exception as error:
        places = [
            f", at {frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == name.partition(":")[0]
        ]
        raise UserError(
            f"{key} {name} {fault} ({type(error).__name__}: {error}"
            f"{''.join(places[-1:])}). Correct the name or the module."
        ) from error


@contextmanager
def working_folder_importable() -> Iterator[None]:
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
