"""The program: its commands, and how their failures end it."""

import sys

import typer

from oneflow_face import __version__
from oneflow_face.cli.commands import (
    audit,
    bench,
    compare,
    convert,
    demo,
    doctor,
    embed,
    eval,
    export,
    inspect,
    pairs,
    plan,
    stage,
    train,
)
from oneflow_face.cli.job_options import SETTINGS_FOLLOW
from oneflow_face.errors import JobError, UserError
from oneflow_face.system.atomic import NO_ROOM
from oneflow_face.system.console import console, show_messages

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


# In the order of a user's work, which is that of `--help`.
app.command("demo", context_settings=SETTINGS_FOLLOW)(demo.command)
app.command("audit", cls=audit.Command)(audit.command)
app.command("convert")(convert.command)
app.command("pairs")(pairs.command)
app.command("inspect")(inspect.command)
app.command("stage")(stage.command)
app.command("doctor", context_settings=SETTINGS_FOLLOW)(doctor.command)
app.command("plan", context_settings=SETTINGS_FOLLOW)(plan.command)
app.command("bench", context_settings=SETTINGS_FOLLOW)(bench.command)
app.command("train", context_settings=SETTINGS_FOLLOW)(train.command)
app.command("eval")(eval.command)
app.command("export")(export.command)
app.command("embed")(embed.command)
app.command("compare")(compare.command)


def main(arguments: list[str] | None = None) -> None:
    show_messages()
    try:
        app(arguments, prog_name="oneflow-face")
    except (UserError, JobError, OSError) as error:
        from oneflow_face.system.local_copy import with_origins

        console.print(f"error: {with_origins(_describe(error))}", style="red")
        sys.exit(1 if isinstance(error, JobError) else 2)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in NO_ROOM and error.filename:
        return (
            f"{error.filename} could not be written: {error.strerror}. "
            "Make room there, or write to another disk."
        )
    return str(error)
