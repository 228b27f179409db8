from typing import Any

import typer

from oneflow_face.cli.job_options import Config, DryRun, NodeRank, job_settings, launch
from oneflow_face.cli.output import JsonFlag
from oneflow_face.system.console import recorded_messages


def command(
    context: typer.Context,
    config: Config,
    node_rank: NodeRank = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model. Settings follow the config as key=value or --key value."""
    from oneflow_face.launch.spec import JobSpec
    from oneflow_face.training.job import train

    with recorded_messages() as notes:
        settings = job_settings(config, context.args, node_rank)
    job = JobSpec(train, settings, {"notes": notes})
    launch(job, _describe, node_rank=node_rank, dry_run=dry_run, as_json=as_json)


def _describe(result: dict[str, Any]) -> str:
    reached = f"step {result['step']:,} of {result['total_steps']:,}"
    if result["step"] < result["total_steps"]:
        return f"Saved at {reached} in {result['output']}. Add resume=True to go on."
    return f"Finished at {reached}. The model is {result['model']}."
