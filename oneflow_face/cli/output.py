"""A command's result on stdout, for a person or for a program."""

import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from oneflow_face.system import atomic

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

_NO_WRAPPING = 1 << 16


def print_result(result: Mapping[str, Any], text: str, *, as_json: bool) -> None:
    with atomic.writing_to("the standard output"):
        print(json.dumps(result, allow_nan=False) if as_json else text, flush=True)


def table(
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[int] = (),
    indent: int = 0,
    width: int = _NO_WRAPPING,
) -> str:
    """Align the rows in columns. The columns whose numbers are in `right` are flush right."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))
    for number, column in enumerate(grid.columns):
        column.justify, column.overflow = "right" if number in right else "left", "fold"
    text = io.StringIO()
    Console(file=text, width=width - indent, color_system=None).print(grid)
    return "\n".join(" " * indent + line.rstrip() for line in text.getvalue().splitlines())
