"""`oneflow-face export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oneflow_face.cli.model_options import BgrOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.cli.thresholds import describe_thresholds
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, flag
from oneflow_face.errors import UserError


@reads_sources()
def command(
    model: Annotated[str, typer.Argument(help="A run, RUN:best, checkpoint, weights or ONNX.")],
    out: Annotated[Path, typer.Argument(help="NAME.onnx, NAME.pt, NAME.safetensors or a folder.")],
    file_format: Annotated[
        Literal["onnx", "arcface_torch", "oneflow", "safetensors"] | None,
        typer.Option("--format", help="Unset, by OUT's suffix."),
    ] = None,
    network: NetworkOption = None,
    bgr: BgrOption = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=8, max=2048, help="The size it was trained at, if its file does not say."),
    ] = None,
    input_mean: Annotated[
        str | None,
        typer.Option(
            metavar="R,G,B",
            help="It was trained on (x - mean) / std, for x from 0 to 255. One number will do.",
        ),
    ] = None,
    input_std: Annotated[str | None, typer.Option(metavar="R,G,B", help="That std.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the ONNX file.")] = False,
    calibration: Annotated[
        str | None, typer.Option(help="For --int8: aligned faces, as a folder, list or dataset.")
    ] = None,
    thresholds_from: Annotated[
        str | None,
        typer.Option(metavar="SET", help="Store thresholds, measured on these pairs or people."),
    ] = None,
    detector: Annotated[
        str | None, typer.Option(help="A face detector's ONNX file, for the photos of SET.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.")] = False,
    as_json: JsonFlag = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> None:
    """Write a model as ONNX, or for arcface_torch or OneFlow, and check the result."""
    from oneflow_face.data.datasets.open import check_options, find_source
    from oneflow_face.evaluation.thresholds import find_threshold_set
    from oneflow_face.export.input_options import parse_scaling
    from oneflow_face.export.model import export_model
    from oneflow_face.inference.detector import open_detector
    from oneflow_face.weights.open import resolve_path
    from oneflow_face.weights.source import ModelSource

    if int8 and calibration is None:
        raise UserError("--int8 takes its ranges from real faces. Add --calibration IMAGES.")
    if calibration is not None and not int8:
        raise UserError("--calibration is only for --int8. Add that, or leave it out.")
    if detector is not None and thresholds_from is None:
        raise UserError(
            "--detector is only for the photos of --thresholds-from. Leave it out, and align any "
            "photos for --calibration with `convert --detector` first."
        )
    if detector and reading.whole_images and not calibration:
        raise UserError("--detector finds faces and --whole-images does not. Choose one.")
    if "" in (calibration, thresholds_from):  # A script's variable may be unset.
        raise UserError("--calibration or --thresholds-from is empty. Fill it in, or leave it out.")
    if not (calibration or thresholds_from) and (given := list(reading.given())):
        raise UserError(
            f"{flag(given[0])} is for the images of --calibration or --thresholds-from. "
            "Leave it out."
        )
    of_people = [name for name in ("person_depth", "shared_names") if name in reading.given()]
    if of_people and not thresholds_from:
        raise UserError(f"{flag(of_people[0])} is for --thresholds-from. Leave it out.")
    faces = find_source(calibration, reading, labelled=False) if calibration else None
    pairs = find_threshold_set(thresholds_from, reading) if thresholds_from else None
    sources = [*([faces] if faces else []), *(pairs.sources if pairs else [])]
    check_options(sources, reading, also_used=pairs.protocol.source_options if pairs else ())
    result = export_model(
        ModelSource(resolve_path(model), network, bgr),
        out,
        file_format=file_format,
        overwrite=overwrite,
        image_size=image_size,
        scaling=parse_scaling(input_mean, input_std),
        calibration=faces,
        thresholds_from=pairs,
        detector=None if detector is None else open_detector(detector, "cpu"),
    )
    print_result(result, _describe(result), as_json=as_json)


def _describe(result: dict[str, Any]) -> str:
    takes = ("{network}, " if result["network"] else "") + "{image_size}x{image_size} pixels"
    lines = ["Wrote {path} ({format}): " + takes + " to {embedding_size} values."]
    if "input" in result:
        lines.append(
            "It takes {input[input_type]} {input[colour_order]} in {input[layout]} order, "
            "as (x - {input[input_mean]:g}) / {input[input_std]:g}."
        )
    if "int8" not in result:
        lines.append("Its embeddings differ from the source's by {difference:.1e} of their length.")
    if result["step"] is not None:
        lines.append("The weights are those of step {step}.")
    if "batch_norms_folded" in result:
        lines.append(
            "BatchNorm layers: {batch_norms_folded} folded, {batch_norms_kept} kept. "
            "Denormal weights zeroed: {denormals_zeroed:,}."
        )
    parts = ["\n".join(lines).format_map(result)]
    if "int8" in result:
        parts.append(_describe_int8(result["int8"]))
    if result.get("thresholds"):
        parts.append(describe_thresholds(result["thresholds"], result["mean_face"]))
    return "\n".join(parts)


def _describe_int8(facts: dict[str, Any]) -> str:
    speed = facts["fp32_latency_ms"] / facts["latency_ms"]
    verdict = f"{speed:.2f} times as fast" if speed > 1 else f"slower, at {speed:.2f} of its speed"
    return (
        f"Size: {facts['bytes'] / 1e6:.2f} MB, and {facts['fp32_bytes'] / 1e6:.2f} in fp32.\n"
        f"Latency on one thread of this CPU: {facts['latency_ms']:.2f} ms, and "
        f"{facts['fp32_latency_ms']:.2f} in fp32, so int8 is {verdict}.\n"
        f"Cosine to fp32's embeddings: {facts['mean_cosine']:.4f} on average and "
        f"{facts['min_cosine']:.4f} at worst, on {facts['held_out_images']} images that "
        "calibration did not see."
    )
