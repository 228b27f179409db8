"""The program: its commands, and how their failures end it."""

import importlib
import sys

import typer

from oneflow_face import __version__
from oneflow_face.errors import JobError, UserError
from oneflow_face.system.console import console, show_messages

# Files of `commands/`, in the order of a user's work, which is that of `--help`.
_COMMANDS = (
    "demo",
    "convert",
    "pairs",
    "inspect",
    "stage",
    "doctor",
    "plan",
    "bench",
    "train",
    "eval",
    "export",
    "embed",
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _program(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Train face-recognition models on up to tens of millions of identities."""
    if version:
        print(__version__)
        raise typer.Exit


for _name in _COMMANDS:
    _module = importlib.import_module(f"oneflow_face.cli.commands.{_name}")
    app.command(_name, context_settings=getattr(_module, "CONTEXT", None))(_module.command)


def main(arguments: list[str] | None = None) -> None:
    show_messages()
    try:
        app(arguments, prog_name="oneflow-face")
    except (UserError, JobError, OSError) as error:
        console.print(f"error: {error}", style="red")
        sys.exit(1 if isinstance(error, JobError) else 2)
