"""Where a result may be written."""

from pathlib import Path

from oneflow_face.errors import UserError


def prepare(out: Path, *, overwrite: bool, folder: bool = False) -> None:
    """Make the parent folder, and refuse to replace anything unasked."""
    if out.exists() and out.is_dir() != folder:
        found, wanted = ("file", "folder") if folder else ("folder", "file")
        raise UserError(f"{out} is a {found}, and the result is a {wanted}. Choose another name.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} already exists. Choose another name, or add --overwrite.")
    if file := next((each for each in out.parents if each.is_file()), None):
        raise UserError(f"{out} cannot be written, as {file} is a file. Choose another name.")
    out.parent.mkdir(parents=True, exist_ok=True)
