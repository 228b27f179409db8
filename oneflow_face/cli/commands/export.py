"""`oneflow-face export`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.model_options import NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result


class Format(str, Enum):
    ONNX = "onnx"
    ARCFACE_TORCH = "arcface_torch"
    ONEFLOW = "oneflow"
    SAFETENSORS = "safetensors"


def command(
    model: Annotated[Path, typer.Argument(help="A run, RUN:best, a checkpoint or weights.")],
    out: Annotated[Path, typer.Argument(help="NAME.onnx, NAME.pt, NAME.safetensors or a folder.")],
    file_format: Annotated[
        Format | None, typer.Option("--format", help="Unset, by OUT's suffix.")
    ] = None,
    network: NetworkOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a model as ONNX, or for arcface_torch or OneFlow, and check the result."""
    from oneflow_face.export.model import export_model

    asked = file_format.value if file_format else None
    result = export_model(model, out, file_format=asked, network=network, overwrite=overwrite)
    lines = [
        "Wrote {path} ({format}): {network}, {image_size}x{image_size} RGB to {embedding_size} "
        "values.",
        "Its embeddings differ from the source's by {difference:.1e} of their length.",
    ]
    if result["step"] is not None:
        lines.append("The weights are those of step {step}.")
    if result["format"] == "onnx":
        lines.append(
            "BatchNorm layers: {batch_norms_folded} folded, {batch_norms_kept} kept. "
            "Denormal weights zeroed: {denormals_zeroed:,}."
        )
    print_result(result, "\n".join(lines).format_map(result), as_json=as_json)
