"""`oneflow-face eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from oneflow_face.cli.model_options import Device, DeviceOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.errors import UserError

_ROWS = {
    "accuracy": ("accuracy", "{accuracy:.4f} +/- {std:.4f}, on {pairs:,} pairs"),
    "threshold": ("cosine threshold", "{threshold:.3f}"),
    "templates": ("templates", "{templates:,}, in {pairs:,} pairs"),
    "top1": ("top-1", "{top1:.4f}, on {images:,} images"),
    "top5": ("top-5", "{top5:.4f}"),
    "auc": ("AUC", "{auc:.4f}"),
    "xnorm": ("embeddings", "mean length {xnorm:.2f}, spread {spread:.3f}"),
}


def command(
    model: Annotated[
        Path, typer.Argument(help="A run, RUN:best, a checkpoint, weights or an ONNX file.")
    ],
    sets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SET]...",
            help="A .bin, a folder of validation or labelled parts, an IJB folder, or a name in "
            "the run's validation folder. Left out, the run's own sets.",
        ),
    ] = None,
    network: NetworkOption = None,
    far: Annotated[
        list[str] | None, typer.Option(help="FARs to give the TAR at, such as 1e-3,1e-2.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the ROC curves to this .png, .svg or .pdf.")
    ] = None,
    folds: Annotated[int, typer.Option(min=1, help="Folds of a pair set.")] = 10,
    devices: Annotated[int, typer.Option(min=1, max=256, help="Ranks to spread over.")] = 1,
    device: DeviceOption = Device.AUTO,
    batch_size: Annotated[int, typer.Option(min=1, help="Images per rank at a time.")] = 64,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the plot.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on verification sets, IJB-B/C or labelled parts."""
    from oneflow_face.evaluation.job import EvalSettings, evaluate
    from oneflow_face.evaluation.plot import check_plot_path
    from oneflow_face.launch.launcher import run_job
    from oneflow_face.launch.rank import keep_freed_memory
    from oneflow_face.ranks.context import RankContext

    arguments = {
        "model": str(model),
        "network": network,
        "device": device.value,
        "fars": sorted({_rate(word) for words in far or () for word in words.split(",")}),
        "plot": plot and str(plot),
    }
    if plot:
        check_plot_path(plot, overwrite)
    validation = {"val_targets": sets or (), "val_batch_size": batch_size, "nrof_folds": folds}
    settings = EvalSettings.checked(validation | {"device_num_per_node": devices})
    if devices == 1:
        keep_freed_memory()
        result = evaluate(settings, RankContext(), arguments)
    else:
        result = run_job(evaluate, settings, arguments)
    text = "\n".join(_describe(name, figures) for name, figures in result.items())
    print_result(result, text, as_json=as_json)


def _rate(word: str) -> float:
    try:
        if 1e-12 <= float(word) < 1:
            return float(word)
    except ValueError:
        pass
    raise UserError(f"--far has {word!r}. Give rates between 0 and 1, such as 1e-3,1e-2.")


def _describe(name: str, figures: dict[str, Any]) -> str:
    rows = [
        (label, text.format(**figures)) for key, (label, text) in _ROWS.items() if key in figures
    ]
    for far, point in figures.get("operating_points", {}).items():
        found = point.get("note") or "{tar:.4f}, at cosine {threshold:.3f}".format(**point)
        rows.append((f"TAR at FAR {far}", found))
    if figures["step"] is not None:
        rows.append(("weights", f"step {figures['step']}"))
    return f"{name}\n{table(rows, indent=2)}"
