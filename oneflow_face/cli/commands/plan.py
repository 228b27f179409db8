import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from oneflow_face.cli.job_options import Config, typed_settings
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.errors import UserError
from oneflow_face.system.resources import parse_size, size_text

log = logging.getLogger(__name__)

Result = Mapping[str, Any]

_MIB = 2**20


def command(
    context: typer.Context,
    config: Config,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A rank's memory, as in 80GB. Unset, this machine's."),
    ] = None,
    host_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A node's memory. Unset, this machine's."),
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=65536, help="Plan for this many ranks in all.")
    ] = None,
    speed: Annotated[
        str | None,
        typer.Option(metavar="NUMBER|FILE", help="The job's images a second, or bench's JSON."),
    ] = None,
    disk_speed: Annotated[
        str, typer.Option(metavar="SIZE", help="What the run's disk or store takes in a second.")
    ] = "500MiB",
    sbatch: Annotated[
        bool, typer.Option("--sbatch", help="Print a Slurm batch script for the job instead.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Work out a job's memory, hours and disk, and what fits. Nothing is started."""
    from oneflow_face.bench import plan
    from oneflow_face.config.load import load_settings
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.sbatch import batch_script, longer_grace_period, memory_request

    overrides = typed_settings(context.args)
    settings = load_settings(config, overrides, needs_addresses=False)
    if sbatch and settings.max_steps and not settings.resume:
        # The script resumes, and so leaves out a max_steps that a run's config.json has.
        settings = load_settings(config, overrides | {"resume": "auto"}, needs_addresses=False)
    check_engine(settings)
    if ranks:
        settings = plan.on_ranks(settings, ranks)
        overrides |= {key: getattr(settings, key) for key in ("num_nodes", "device_num_per_node")}
    if memory is not None or sbatch:
        settings = plan.for_another_machine(settings)
    of_rank, of_node = (
        None if size is None else parse_size(size) for size in (memory, host_memory)
    )
    if not (per_second := parse_size(disk_speed.removesuffix("/s"))):
        raise UserError("--disk-speed is 0. Give what the disk takes in a second, as in 2GiB.")
    result = plan.plan_job(
        settings, of_rank, node_memory=of_node, speed=speed, disk_speed=per_second
    )
    if not sbatch:
        print_result(result, describe(result), as_json=as_json)
        return
    if grace_period := longer_grace_period(settings, overrides, result["save_seconds"]):
        overrides["grace_period"] = grace_period
        settings = settings.changed(grace_period=grace_period)
        result |= plan.stop_figures(result["checkpoint_mb"], grace_period)
    # CPU ranks are planned for this machine, whose memory says nothing of a node with GPUs.
    knows_node = result["device"] == "cpu" or not result["host_is_this_machine"]
    request = memory_request(
        need=result["host_mb"] * _MIB,
        page_cache=result["page_cache_mb"] * _MIB,
        node_memory=result["host_memory_mb"] * _MIB if knows_node else None,
    )
    script = batch_script(
        config,
        overrides,
        settings,
        on_gpus=result["device"] == "cuda",
        cpus=plan.cpus_for_rank(settings, result["device"]),
        memory=request,
    )
    log.info("%s", "\n".join(_verdicts(result)))
    print_result(result | {"sbatch": script}, script.rstrip(), as_json=as_json)


def describe(result: Result) -> str:
    return "\n".join([*_tables(result), *_verdicts(result)])


def _tables(result: Result) -> Iterator[str]:
    device = "GPU" if result["device"] == "cuda" else "CPU"
    mode = "graph mode" if result["head_compiled"] else "graph mode, eager head"
    yield (
        f"{result['network']}, {result['num_classes']:,} classes, batch {result['batch_size']} on "
        f"{result['ranks']} {device} rank(s) in {result['nodes']} node(s), "
        f"{result['activation_bits']}-bit activations, {mode if result['graph'] else 'eager'}"
    )
    total = "total" if result["complete"] else "at least"
    yield from _table("Memory of a rank", result["parts_mb"] | {total: result["total_mb"]})
    yield from _table("Host memory of a node", result["node_parts_mb"] | {total: result["host_mb"]})
    sent = {f"sent: {name}": size for name, size in result["sent_mb"].items() if size}
    head = {"the head's rows and temporaries, in memory": result["head_traffic_mb"]}
    yield from _table("Traffic of a rank in one step", head | sent)
    disk = {"a checkpoint": result["checkpoint_mb"], "the run, at most": result["disk_mb"]}
    yield from _table("Disk", disk)


def _verdicts(result: Result) -> Iterator[str]:
    yield _length(result)
    yield (
        f"A stop must write {_size(result['checkpoint_mb'])} in {result['grace_period']:g} s "
        f"(grace_period), which takes a disk or store of {_size(result['stop_mb_per_s'])}/s. At "
        f"{_size(result['disk_mb_per_s'])}/s (--disk-speed), a save takes "
        f"{result['save_seconds']:,.0f} s."
    )
    here = result["host_is_this_machine"]
    yield (
        f"A node's {_size(result['host_mb'])} {_verdict(result, 'host_fits')} in "
        f"{_size(result['host_memory_mb'])} of host memory"
        + (", which is this machine's. --host-memory gives another size." if here else ".")
    )
    if result["page_cache_mb"]:
        yield f"Up to {_size(result['page_cache_mb'])} more keeps the data in the page cache."
    if "fits" in result:
        yield (
            f"It {_verdict(result, 'fits')} in {_size(result['memory_mb'])} a rank, which holds a "
            f"job of up to {result['most_classes']:,} classes."
        )
        if result["remedies"]:
            yield from ["These would help:", *(f"  {line}" for line in result["remedies"])]
    else:
        yield "There is no GPU here. Give its size, as in --memory 80GB, to see what fits."
    if not result["complete"]:
        yield "The backbone and the logits cannot be counted for this engine or network."
    yield f"All sizes are computed. Never measured: {'; '.join(result['unmeasured'])}."


def _length(result: Result) -> str:
    if not result["steps"]:
        return "The run's length is not known. Give num_image, total_steps or the data."
    steps = f"The run has {result['steps']:,} steps"
    if result["steps_per_epoch"]:
        steps += f", {result['steps_per_epoch']:,} to an epoch"
    if result["hours"] is None:
        return f"{steps}. For its hours, give --speed images a second, or bench's JSON."
    return (
        f"{steps}. At {result['images_per_s']:,.1f} img/s ({result['speed_source']}) they take "
        f"{result['hours']:,.2f} hours, without validation and saving."
    )


def _verdict(result: Result, key: str) -> str:
    if not result[key]:
        return "does not fit"
    return "fits" if result["complete"] else "may fit"


def _size(mib: float) -> str:
    return size_text(mib * _MIB)


def _table(title: str, sizes: Mapping[str, float]) -> list[str]:
    rows = [(name, _size(size)) for name, size in sizes.items()]
    return [title, table(rows, right=[1], indent=2)]
