from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oneflow_face.cli.job_options import Config, DryRun, NodeRank, job_settings, launch
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.errors import UserError

Result = Mapping[str, Any]


def command(
    context: typer.Context,
    config: Config,
    only: Annotated[
        Literal["head", "data"] | None, typer.Option(help="Time one part of the step.")
    ] = None,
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
    from oneflow_face.bench.job import bench
    from oneflow_face.bench.options import BenchOptions
    from oneflow_face.launch.spec import JobSpec

    settings = job_settings(config, context.args, node_rank)
    options = BenchOptions(
        only=only,
        baseline=baseline,
        steps=steps,
        seconds=seconds,
        warm_up=warm_up,
        simulate_ranks=simulate_ranks,
    )
    options.check(settings)
    if sweep is None:
        if heads or out or overwrite:
            raise UserError("--heads, --out and --overwrite need --sweep, as in --sweep 100k,1M.")
        job = JobSpec(bench, settings, asdict(options))
        launch(job, describe, node_rank=node_rank, dry_run=dry_run, as_json=as_json)
        return
    if only == "data" or node_rank is not None or dry_run:
        raise UserError("--sweep does not go with --only data, --node-rank or --dry-run.")
    kinds = sweeping.parse_heads(heads, options.measured(settings).world_size)
    jobs = sweeping.points(settings, sweeping.parse_counts(sweep), kinds)
    result = sweeping.sweep(jobs, options, out or Path(), overwrite=overwrite)
    print_result(result, _describe_sweep(result), as_json=as_json)


def _describe_sweep(result: Result) -> str:
    compared = any(row["speedup"] for row in result["rows"])
    rows = [["classes", "head", "img/s", "step ms", "peak MiB", "speed-up" if compared else ""]]
    forms = ("{images_per_s:,.1f}", "{step_ms:,.1f}", "{peak_memory_mb:,.0f}", "{speedup:.2f}x")
    for row in result["rows"]:
        shown = forms[: 4 if compared else 3] if row["outcome"] == "ok" else ["{outcome}"]
        rows.append([form.format(**row) for form in ("{num_classes:,}", "{head}", *shown)])
    note = ["SIMULATED: one rank ran, and nothing was sent."] * result["simulated"]
    written = f"Wrote {result['csv']} and {result['plot']}."
    return "\n".join([table(rows, right=(0, 2, 3, 4, 5)), *note, written])


def describe(result: Result) -> str:
    return f"{_title(result)}\n{table(_lines(result), indent=2)}"


def _title(result: Result) -> str:
    ranks = f"{result['ranks']} rank{'s' * (result['ranks'] > 1)}"
    batch = f"batch {result['batch_size']} on {ranks}"
    if result["part"] == "data":
        return f"Loader alone: {batch}, {result['threads']} decoding thread(s) each"
    what = "Head alone" if result["part"] == "head" else f"Whole step of {result['network']}"
    head = f"{result['num_classes']:,} classes at rate {result['sample_rate']:g}"
    if result["head_optimizer"] != "same":
        head += f" with head_optimizer={result['head_optimizer']}"
    what += " and its teacher" * result["with_teacher"]
    return f"{what}: {head}, {batch} ({result['engine']})"


def _lines(result: Result) -> Iterator[tuple[str, str]]:
    if result["simulated"]:
        yield "SIMULATED", "one rank ran, on copies of its own embeddings; nothing was sent"
    if "source" in result:
        yield "images", f"{result['source']}, {result['image_bytes'] / 1000:.1f} kB each"
    yield "speed", _speed(result)
    if "split_ms" in result:
        yield "split", _split(result["split_ms"])
    if "floor_ms" in result:
        times = f"the head takes {result['step_ms'] / result['floor_ms']:.2f}x that"
        yield "floor", f"{result['floor_ms']:,.1f} ms for the three matrix products; {times}"
    if "bare_decode" in result:
        yield "bare decode", _speed(result["bare_decode"])
        yield "share", f"the loader reaches {result['bare_decode_share']:.0%} of that"
    if "baseline" in result:
        yield "baseline", _speed(result["baseline"])
        yield "speed-up", f"{result['speedup']:.2f}x"
    if "peak_share" in result:
        rates = f"{result['gflops']:,.0f} of {result['peak_gflops']:,.0f} GFLOP/s per rank"
        yield "arithmetic", f"{result['peak_share']:.0%} of the matrix-product peak ({rates})"
        if result["part"] == "step" and result["memory"] == "host":
            yield "", "counted the plain way; Winograd convolutions do less, so this can pass 100%"
    elif result["part"] != "data":
        yield "arithmetic", "not counted for this engine, backbone or teacher"
    whose = ", read before the baseline was built" if "baseline" in result else ""
    memory = f"{result['peak_memory_mb']:,.0f} MiB of {result['memory']} memory"
    yield "peak memory", f"{memory} on the fullest rank{whose}"
    yield "left out", f"{result['warm_up_s']:.1f} s of warm-up and compilation"
    yield "", result["leaves_out"]


def _speed(figures: Result) -> str:
    spread = f"10% to 90%: {figures['step_ms_p10']:,.1f} to {figures['step_ms_p90']:,.1f}"
    step = f"{figures['step_ms']:,.1f} ms a step ({spread}; {figures['timings']} timings)"
    return f"{figures['images_per_s']:,.1f} img/s, {step}"


def _split(milliseconds: Mapping[str, float]) -> str:
    text = ", ".join(f"{name} {value:,.1f} ms" for name, value in milliseconds.items())
    return text + ("; this engine gives no finer split" if "step" in milliseconds else "")
