from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.job_options import SETTINGS_FOLLOW, Config, DryRun, NodeRank, launch
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.errors import UserError

CONTEXT = SETTINGS_FOLLOW


class Part(str, Enum):
    head = "head"
    data = "data"


def command(
    context: typer.Context,
    config: Config,
    only: Annotated[Part | None, typer.Option(help="Time one part of the step.")] = None,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Also time the usual way, in turns with ours.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="About how long to take timings.")] = 10,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Take this many timings instead.")
    ] = None,
    warm_up: Annotated[int, typer.Option(min=1, help="Untimed steps at the start.")] = 2,
    simulate_ranks: Annotated[
        int | None, typer.Option(min=2, max=65536, help="Be one rank of a job of this many.")
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="COUNTS", help="Class counts to try, as in 100k,1M,10M.")
    ] = None,
    heads: Annotated[
        str | None, typer.Option(metavar="KINDS", help="Of a sweep: replicated,split,sampled.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for sweep.csv and sweep.png. Unset, this one.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files.")] = False,
    node_rank: NodeRank = None,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Time the training step on synthetic data. Settings follow the config, as in train."""
    from oneflow_face.bench import sweep as sweeping
    from oneflow_face.bench.report import describe
    from oneflow_face.bench.request import JOB, Request
    from oneflow_face.config.load import load_settings
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.orders import JobSpec

    settings = load_settings(config, context.args)
    check_engine(settings)
    request = Request(only and only.value, baseline, steps, seconds, warm_up, simulate_ranks)
    request.check(settings)
    if sweep is None:
        if heads or out or overwrite:
            raise UserError("--heads, --out and --overwrite need --sweep, as in --sweep 100k,1M.")
        order = JobSpec(JOB, settings, asdict(request))
        launch(order, describe, node_rank=node_rank, dry_run=dry_run, as_json=as_json)
        return
    if only == Part.data or node_rank is not None or dry_run:
        raise UserError("--sweep does not go with --only data, --node-rank or --dry-run.")
    kinds = sweeping.parse_heads(heads, request.as_seen_by_a_rank(settings).world_size)
    jobs = sweeping.points(settings, sweeping.parse_counts(sweep), kinds)
    result = sweeping.sweep(jobs, request, (out or Path()).expanduser(), overwrite=overwrite)
    print_result(result, sweeping.describe(result), as_json=as_json)
