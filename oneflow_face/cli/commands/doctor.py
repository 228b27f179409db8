from pathlib import Path
from typing import Annotated, Any

import typer

from oneflow_face.cli.job_options import DryRun, NodeRank, job_settings, launch
from oneflow_face.cli.output import JsonFlag, table
from oneflow_face.errors import UserError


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
    from oneflow_face.config.section import Mark
    from oneflow_face.config.settings import TrackerSettings
    from oneflow_face.doctor.job import doctor, review, without_secrets
    from oneflow_face.launch.spec import JobSpec

    words = context.args
    if config.startswith("-") or ("=" in config and not Path(config).exists()):
        config, words = "base", [config, *words]
    try:
        settings = job_settings(config, words, node_rank)
    except UserError as error:
        raise UserError(without_secrets(str(error))) from None
    # A failure is the answer, so nothing restarts. No tracker runs, so their secrets stay here.
    secrets = dict.fromkeys(TrackerSettings.marked(Mark.SECRET))
    job = JobSpec(doctor, settings.changed(max_restarts=0, **secrets))
    launch(job, describe, node_rank=node_rank, dry_run=dry_run, as_json=as_json, review=review)


def describe(result: dict[str, Any]) -> str:
    checks = result["checks"]
    rows = [("ok" if each["ok"] else "FAILED", each["name"], each["detail"]) for each in checks]
    failed = ", ".join(each["name"] for each in checks if not each["ok"])
    return table(rows) + (f"\nFailed: {failed}." if failed else "\nAll checks passed.")
