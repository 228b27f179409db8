"""What the commands that start ranks have in common."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oneflow_face.cli.output import print_result
from oneflow_face.errors import UserError
from oneflow_face.launch.result import STOPPED_STATUS, StoppedError
from oneflow_face.system.console import console

if TYPE_CHECKING:
    from oneflow_face.config.settings import Settings
    from oneflow_face.launch.launcher import Review
    from oneflow_face.launch.spec import JobSpec

SETTINGS_FOLLOW = {"allow_extra_args": True, "ignore_unknown_options": True}

Config = Annotated[
    str, typer.Argument(metavar="CONFIG [KEY=VALUE]...", help="A config file or a preset's name.")
]
NodeRank = Annotated[
    int | None, typer.Option(help="Start only this node's ranks, here, without ssh.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the commands, and start nothing.")]


def typed_settings(words: Sequence[str]) -> dict[str, Any]:
    """Parse the command line's settings, and refuse a password, which other users could read."""
    from oneflow_face.config.keys import key_of
    from oneflow_face.config.overrides import COMMAND_LINE, parse_overrides
    from oneflow_face.config.secrets import split_secrets

    overrides = parse_overrides(words)
    for spelling, value in overrides.items():
        is_address = key_of(spelling, COMMAND_LINE) == "sacred_mongo_host"
        if is_address and (secrets := split_secrets(value)[1]):
            raise UserError(
                f"{spelling} on the command line holds a password, which the process list shows "
                f"to every user of this machine. Leave it out, and set {' and '.join(secrets)}."
            )
    return overrides


def job_settings(config: str, words: Sequence[str], node_rank: int | None) -> "Settings":
    from oneflow_face.config.load import load_settings
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.placement import outside_launcher

    is_rank = node_rank is None and outside_launcher()
    settings = load_settings(config, typed_settings(words), needs_addresses=not is_rank)
    check_engine(settings)
    return settings


def launch(
    job: "JobSpec",
    describe: Callable[[dict[str, Any]], str],
    *,
    node_rank: int | None,
    dry_run: bool,
    as_json: bool,
    review: "Review" = lambda result: result,
) -> None:
    from oneflow_face.launch import launcher

    if dry_run:
        lines = launcher.dry_run(job, node_rank)
        print_result({"commands": lines}, "\n".join(lines), as_json=as_json)
        return

    def show(result: dict[str, Any]) -> None:
        where = "Node 0 reports: " if node_rank else ""  # Its paths are not this node's.
        print_result(result, where + describe(result), as_json=as_json)

    try:
        status = launcher.run_command(job, node_rank, show, review)
    except StoppedError as error:
        console.print(f"The job {error}")
        status = STOPPED_STATUS
    if status:
        raise typer.Exit(status)
