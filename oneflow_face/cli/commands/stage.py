"""`stage`: copy a dataset to a RAM disk."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oneflow_face.cli.output import JsonFlag, print_result


def command(
    dataset: Annotated[Path, Argument(help="A dataset. Any but parts is converted first.")],
    stage_dir: Annotated[Path, Argument(help="A folder on a RAM disk.")] = Path("/dev/shm"),
    prefix: Annotated[str, Option(help="How the part names start.")] = "part-",
    as_json: JsonFlag = False,
) -> None:
    """Copy a dataset's parts to a RAM disk, or reuse the copy there, and print its path."""
    from oneflow_face.data.datasets.open import find_source
    from oneflow_face.data.datasets.stage import stage
    from oneflow_face.prepare.as_parts import as_parts

    copy = stage(as_parts(find_source(dataset, prefix)), stage_dir).path
    print_result({"path": str(copy)}, str(copy), as_json=as_json)
