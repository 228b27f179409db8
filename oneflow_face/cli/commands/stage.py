"""`stage`: copy a dataset to a RAM disk."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions


@reads_sources()
def command(
    dataset: Annotated[Path, Argument(help="A dataset. Any but parts is converted first.")],
    stage_dir: Annotated[Path, Argument(help="A folder on a RAM disk.")] = Path("/dev/shm"),
    as_json: JsonFlag = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> None:
    """Copy a dataset's parts to a RAM disk, or reuse the copy there, and print its path."""
    from oneflow_face.data.datasets.open import check_options, find_source
    from oneflow_face.data.datasets.stage import stage
    from oneflow_face.prepare.as_parts import as_parts
    from oneflow_face.system.destination import check_output_folder

    stage_dir = check_output_folder(stage_dir)
    source = find_source(dataset, reading)
    check_options([source], reading)
    copy = stage(as_parts(source), stage_dir).path
    print_result({"path": str(copy)}, str(copy), as_json=as_json)
