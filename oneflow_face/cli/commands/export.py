"""`oneflow-face export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oneflow_face.cli.model_options import BgrOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, flag
from oneflow_face.errors import UserError


@reads_sources(without=("person_depth", "shared_names"))
def command(
    model: Annotated[str, typer.Argument(help="A run, RUN:best, a checkpoint or weights.")],
    out: Annotated[Path, typer.Argument(help="NAME.onnx, NAME.pt, NAME.safetensors or a folder.")],
    file_format: Annotated[
        Literal["onnx", "arcface_torch", "oneflow", "safetensors"] | None,
        typer.Option("--format", help="Unset, by OUT's suffix."),
    ] = None,
    network: NetworkOption = None,
    bgr: BgrOption = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the ONNX file.")] = False,
    calibration: Annotated[
        Path | None, typer.Option(help="For --int8: aligned faces, as a folder, list or dataset.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.")] = False,
    as_json: JsonFlag = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> None:
    """Write a model as ONNX, or for arcface_torch or OneFlow, and check the result."""
    from oneflow_face.data.datasets.open import check_options, find_source
    from oneflow_face.export.model import export_model
    from oneflow_face.weights.source import ModelSource

    if int8 and calibration is None:
        raise UserError("--int8 takes its ranges from real faces. Add --calibration IMAGES.")
    if calibration and not int8:
        raise UserError("--calibration is only for --int8. Add that, or leave it out.")
    source = None
    if calibration:
        source = find_source(calibration, reading, labelled=False)
        check_options([source], reading)
    elif given := list(reading.given()):
        raise UserError(f"{flag(given[0])} is for the images of --calibration. Leave it out.")
    result = export_model(
        ModelSource(Path(model), network, bgr),
        out,
        file_format=file_format,
        overwrite=overwrite,
        calibration=source,
    )
    print_result(result, _describe(result), as_json=as_json)


def _describe(result: dict[str, Any]) -> str:
    takes = (
        "{network}, {image_size}x{image_size} RGB" if result["network"] else "{image_size} pixels"
    )
    lines = ["Wrote {path} ({format}): " + takes + " to {embedding_size} values."]
    if "int8" not in result:
        lines.append("Its embeddings differ from the source's by {difference:.1e} of their length.")
    if result["step"] is not None:
        lines.append("The weights are those of step {step}.")
    if "batch_norms_folded" in result:
        lines.append(
            "BatchNorm layers: {batch_norms_folded} folded, {batch_norms_kept} kept. "
            "Denormal weights zeroed: {denormals_zeroed:,}."
        )
    text = "\n".join(lines).format_map(result)
    return f"{text}\n{_describe_int8(result['int8'])}" if "int8" in result else text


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
