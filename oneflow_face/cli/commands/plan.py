from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from oneflow_face.cli.job_options import Config
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.system.resources import parse_size, size_text

_MIB = 2**20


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
    from oneflow_face.bench.plan import plan_job
    from oneflow_face.config.load import load_settings
    from oneflow_face.engines.select import check_engine

    settings = load_settings(config, context.args)
    check_engine(settings)
    size = None if memory is None else parse_size(memory)
    result = plan_job(settings, size, ranks)
    print_result(result, describe(result), as_json=as_json)


def describe(result: Mapping[str, Any]) -> str:
    return "\n".join(_lines(result))


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    device = "GPU" if result["device"] == "cuda" else "CPU"
    mode = "graph mode" if result["head_compiled"] else "graph mode, eager head"
    yield (
        f"{result['network']}, {result['num_classes']:,} classes, batch {result['batch_size']} on "
        f"{result['ranks']} {device} rank(s), {result['activation_bits']}-bit activations, "
        f"{mode if result['graph'] else 'eager'}"
    )
    total = {"total" if result["complete"] else "at least": result["total_mb"]}
    yield from _table("Memory of a rank", result["parts_mb"] | total)
    if not result["complete"]:
        yield "  The backbone and the logits cannot be counted for this engine or network."
    yield from _table("On its host", result["host_parts_mb"])
    sent = {f"sent: {name}": size for name, size in result["sent_mb"].items() if size}
    head = {"the head's rows, read and written": result["head_traffic_mb"]}
    yield from _table("Traffic of a rank in one step", head | sent)
    if "fits" not in result:
        yield "There is no GPU here. Give its size, as in --memory 24GiB, to see what fits."
        return
    verdict = "fits" if result["fits"] else "does not fit"
    verdict = "may fit" if result["fits"] and not result["complete"] else verdict
    yield (
        f"It {verdict} in {size_text(result['memory_mb'] * _MIB)} a rank, which holds a job of up "
        f"to {result['most_classes']:,} classes."
    )
    if result["remedies"]:
        yield from ["These would help:", *(f"  {line}" for line in result["remedies"])]


def _table(title: str, sizes: Mapping[str, float]) -> list[str]:
    rows = [(name, size_text(size * _MIB)) for name, size in sizes.items()]
    return [title, table(rows, right=[1], indent=2)] if rows else []
