"""`oneflow-face eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from oneflow_face.cli.model_options import BgrOption, DetectorOption, DeviceOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.errors import UserError

_SETS, _MODELS, _FILES = "Sets", "A second model", "Files to write"

Value = TypeVar("Value")


def _option(text: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


@reads_sources()
def command(
    model: Annotated[
        str, typer.Argument(help="A run, RUN:best, a checkpoint, weights, ONNX or an hf:// name.")
    ],
    sets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SET]...",
            help="A folder per person, a list of images or pairs, a .bin, parts, IJB, TinyFace, "
            "or a name in the run's validation folder. Left out, the run's own sets.",
        ),
    ] = None,
    network: NetworkOption = None,
    bgr: BgrOption = None,
    detector: DetectorOption = None,
    far: Annotated[list[str] | None, _option("FARs to give the TAR at, such as 1e-3,1e-2.")] = None,
    fpir: Annotated[list[str] | None, _option("In 1:N, FPIRs to give the FNIR at.")] = None,
    threshold: Annotated[list[float] | None, _option("A cosine to give FAR and FRR at.")] = None,
    groups: Annotated[
        list[Path] | None, _option("A CSV of people or images and their groups, for --threshold.")
    ] = None,
    protocol: Annotated[
        Literal["auto", "all-pairs"] | None,
        _option("`all-pairs` scores every pair of labelled parts, not top-1.", _SETS),
    ] = None,
    same_labels: Annotated[
        bool,
        _option(
            "For top-1: another dataset's labels are the run's own people.", _SETS, "--same-labels"
        ),
    ] = False,
    gallery: Annotated[
        list[str] | None, _option("Search this set for the others' people.", _SETS)
    ] = None,
    folds: Annotated[
        int, typer.Option(min=1, help="Folds of a pair set.", rich_help_panel=_SETS)
    ] = 10,
    against: Annotated[list[str] | None, _option("A model to compare with.", _MODELS)] = None,
    tolerance: Annotated[
        list[float] | None,
        _option("Exit with 1 unless MODEL is shown to be at most this much worse.", _MODELS),
    ] = None,
    gallery_model: Annotated[
        str | None, _option("A model for the gallery, or one side of each pair.", _MODELS)
    ] = None,
    other_network: Annotated[
        str | None, _option("--network, for the second model.", _MODELS)
    ] = None,
    other_bgr: Annotated[
        bool | None,
        _option("--bgr or --rgb, for the second model.", _MODELS, "--other-bgr/--other-rgb"),
    ] = None,
    other_threshold: Annotated[
        list[float] | None, _option("--threshold, for the model of --against.", _MODELS)
    ] = None,
    plot: Annotated[Path | None, _option("ROC curves, as .png, .svg or .pdf.", _FILES)] = None,
    scores: Annotated[Path | None, _option("Named pairs and cosines, as .csv.", _FILES)] = None,
    report: Annotated[Path | None, _option("Charts and the worst pairs, as .html.", _FILES)] = None,
    overwrite: Annotated[bool, _option("Replace files that exist.", _FILES, "--overwrite")] = False,
    devices: Annotated[int, typer.Option(min=1, max=256, help="Ranks to spread over.")] = 1,
    device: DeviceOption = "auto",
    batch_size: Annotated[int, typer.Option(min=1, help="Images per rank at a time.")] = 64,
    as_json: JsonFlag = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> None:
    """Score a model or compare two, with 95% intervals."""
    from oneflow_face.distributed.context import RankContext
    from oneflow_face.evaluation.job import EvalSettings, evaluate
    from oneflow_face.evaluation.request import Request
    from oneflow_face.launch.launcher import run_job
    from oneflow_face.launch.rank import keep_freed_memory

    request = Request(
        model=model,
        network=network,
        bgr=bgr,
        device=device,
        protocol=protocol,
        same_labels=same_labels,
        folds=folds,
        fars=_rates("--far", far),
        fpirs=_rates("--fpir", fpir),
        gallery=_one("--gallery", gallery),
        against=_one("--against", against),
        tolerance=_one("--tolerance", tolerance),
        gallery_model=gallery_model,
        other_network=other_network,
        other_bgr=other_bgr,
        detector=detector,
        source_options=reading.given(),
        threshold=_one("--threshold", threshold),
        other_threshold=_one("--other-threshold", other_threshold),
        groups=_text(_one("--groups", groups)),
        plot=_text(plot),
        scores=_text(scores),
        report=_text(report),
    )
    request.check_alone(overwrite)
    validation = {"val_targets": sets or (), "val_batch_size": batch_size, "nrof_folds": folds}
    settings = EvalSettings.checked(validation | {"device_num_per_node": devices})
    if devices == 1:
        keep_freed_memory()
        result = evaluate(settings, RankContext(), asdict(request))
    else:
        result = run_job(evaluate, settings, asdict(request))
    text = "\n".join(table(**arguments) for arguments in result["tables"])
    print_result(result["sets"], text, as_json=as_json)
    if not result["passed"]:
        raise typer.Exit(1)


def _one(option: str, values: list[Value] | None) -> Value | None:
    """Refuse a repeated option, where the last value would otherwise win without a word."""
    if values and len(values) > 1:
        raise UserError(f"{option} is given {len(values)} times. Run `eval` once for each.")
    return values[0] if values else None


def _text(path: Path | None) -> str | None:
    return str(path.expanduser()) if path else None


def _rates(option: str, lists: list[str] | None) -> list[float]:
    def rate(word: str) -> float:
        try:
            if 1e-12 <= float(word) < 1:
                return float(word)
        except ValueError:
            pass
        raise UserError(f"{option} has {word!r}. Give rates between 0 and 1, such as 1e-3,1e-2.")

    return sorted({rate(word) for words in lists or () for word in words.split(",")})
