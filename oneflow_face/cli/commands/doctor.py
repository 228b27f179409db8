from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.job_options import SETTINGS_FOLLOW, DryRun, NodeRank, launch
from oneflow_face.cli.output import JsonFlag

CONTEXT = SETTINGS_FOLLOW


def command(
    context: typer.Context,
    config: Annotated[
        str,
        typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A config file or a preset's name."),
    ] = "base",
    node_rank: NodeRank = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Check that a job will run here: GPUs, compilers, memory, collectives and a small step."""
    from oneflow_face.config.load import load_settings
    from oneflow_face.doctor.report import describe, review
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.spec import JobSpec

    words = context.args
    if config.startswith("-") or ("=" in config and not Path(config).exists()):
        config, words = "base", [config, *words]
    settings = load_settings(config, words)
    check_engine(settings)
    # A failure is the answer, so nothing restarts. The tracker's address may hold a password.
    settings = settings.model_copy(update={"max_restarts": 0, "sacred_mongo_host": None})
    order = JobSpec("oneflow_face.doctor.job:doctor", settings)
    result = launch(
        order, describe, node_rank=node_rank, dry_run=dry_run, as_json=as_json, review=review
    )
    if not all(check["ok"] for check in result.get("checks", ())):
        raise typer.Exit(1)
