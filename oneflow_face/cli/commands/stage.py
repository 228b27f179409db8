"""`stage`: copy a dataset to a RAM disk."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.errors import UserError


def command(
    dataset: Annotated[Path, Argument(help="A dataset. Any but parts is converted first.")],
    stage_dir: Annotated[Path, Argument(help="A folder on a RAM disk.")] = Path("/dev/shm"),
    prefix: Annotated[str, Option(help="How the part names start.")] = "part-",
    label_column: Annotated[
        str | None, Option(help="A list's column of labels: its heading, or its number from 1.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a dataset's parts to a RAM disk, or reuse the copy there, and print its path."""
    from oneflow_face.data.datasets.files import ListImages
    from oneflow_face.data.datasets.open import find_source
    from oneflow_face.data.datasets.stage import stage
    from oneflow_face.prepare.as_parts import as_parts

    source = find_source(dataset, source_prefix=prefix, label_column=label_column)
    if label_column and source.reader is not ListImages:
        raise UserError(f"--label-column is for a list, and {dataset} is not one. Drop it.")
    copy = stage(as_parts(source, label_column=label_column), stage_dir).path
    print_result({"path": str(copy)}, str(copy), as_json=as_json)
