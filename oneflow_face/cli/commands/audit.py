"""`audit`: list a dataset's faults for review."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from oneflow_face.cli.model_options import BgrOption, DetectorOption, DeviceOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.errors import UserError


class Command(TyperCommand):
    """Lets `--against` take every word up to the next option, such as those of `sets/*.bin`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_set = words[-2:-1] == ["--against"] and not word.startswith("-")
            words += ["--against", word] if follows_set else [word]
        return super().parse_args(ctx, words)


@reads_sources()
def command(
    source: Annotated[str, Argument(help="RecordIO, OFRecord, a folder per person, or a list.")],
    out: Annotated[str, Argument(help="The folder for findings.csv and review.html.")],
    model: Annotated[
        str | None, Option(help="A run, weights or ONNX. Without one, only exact duplicates.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="SET...", help="Datasets or pair sets whose people should not be in SOURCE."
        ),
    ] = None,
    threshold: Annotated[
        list[str] | None,
        Option(metavar="KIND=SCORE", help="The lowest score to list, such as alias=0.5."),
    ] = None,
    merge_aliases: Annotated[
        bool, Option("--merge-aliases", help="Start aliases with the action merge, not with none.")
    ] = False,
    detector: DetectorOption = None,
    reading: SourceOptions = DEFAULT_OPTIONS,
    network: NetworkOption = None,
    bgr: BgrOption = None,
    devices: Annotated[int, Option(min=1, max=256, help="Ranks to spread the images over.")] = 1,
    device: DeviceOption = "auto",
    batch_size: Annotated[int, Option(min=1, max=1024, help="Images per rank at a time.")] = 64,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace edited findings.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find duplicates, wrong labels, aliases, test people and non-faces, and change nothing."""
    from oneflow_face.config.settings import LaunchSettings
    from oneflow_face.launch.launcher import run_job
    from oneflow_face.launch.rank import keep_freed_memory
    from oneflow_face.prepare.audit.audit import Request, audit, scan_job

    request = Request(
        source,
        out,
        model=model,
        against=against or (),
        thresholds=dict(_threshold(word) for words in threshold or () for word in words.split(",")),
        detector=detector,
        network=network,
        bgr=bgr,
        device=device,
        batch_size=batch_size,
        reading=reading.given(),
        merge_aliases=merge_aliases,
        overwrite=overwrite,
    )
    settings = LaunchSettings.checked({"device_num_per_node": devices})
    keep_freed_memory()
    result = audit(request, partial(run_job, scan_job, settings) if devices > 1 else None)
    print_result(result, _summary(result), as_json=as_json)


def _threshold(word: str) -> tuple[str, float]:
    from oneflow_face.data.formats.lists.table import parse_number
    from oneflow_face.prepare.audit.findings import KINDS

    kind, _, text = word.partition("=")
    score, highest = parse_number(text), 2 if kind == "outlier" else 1
    if kind not in KINDS or score is None or not 0 < score <= highest:
        raise UserError(
            f"--threshold has {word!r}. Give one of {', '.join(KINDS)} and a score over 0 and up "
            f"to {highest}, such as alias=0.5."
        )
    return kind, score


def _summary(result: dict[str, Any]) -> str:
    def notes(kind: str) -> Iterator[str]:
        if kind in result["doubts"]:
            yield result["doubts"][kind]
        elif kind in result["thresholds"]:
            yield f"threshold {result['thresholds'][kind]:.3f}"
        if count := result["for_review"][kind]:
            yield f"{count:,} left without an action, for you to decide"

    rows = [
        (kind, f"{count:,}", "; ".join(notes(kind))) for kind, count in result["counts"].items()
    ]
    return (
        "Audited {images:,} images of {people:,} people\n{table}\n"
        "Decide the findings in {review} and save them as {findings}, or edit that file. Then run"
        "\n  {convert}"
    ).format(**result, table=table(rows, right={1}, indent=2))
