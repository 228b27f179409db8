from typing import Annotated

import typer

from oneflow_face.cli.job_options import SETTINGS_FOLLOW, Config
from oneflow_face.cli.output import JsonFlag, print_result

CONTEXT = SETTINGS_FOLLOW


def command(
    context: typer.Context,
    config: Config,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A rank's memory, as in 24GiB. Unset, this machine's."),
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=65536, help="Plan for this many ranks in all.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Work out a job's memory and traffic, and the most classes that fit. Nothing is started."""
    from oneflow_face.bench.plan import describe, plan_job
    from oneflow_face.config.load import load_settings
    from oneflow_face.engines.select import check_engine
    from oneflow_face.system.memory import parse_size

    settings = load_settings(config, context.args)
    check_engine(settings)
    size = None if memory is None else parse_size(memory)
    result = plan_job(settings, size, ranks)
    print_result(result, describe(result), as_json=as_json)
