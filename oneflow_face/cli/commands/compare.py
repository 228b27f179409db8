"""`oneflow-face compare`."""

from typing import Annotated, Any

import typer

from oneflow_face.cli.model_options import BgrOption, DetectorOption, DeviceOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.errors import UserError


def command(
    model: Annotated[str, typer.Argument(help="An ONNX file with thresholds, or any other model.")],
    a: Annotated[str, typer.Argument(help="An aligned face, or with --detector a photo.")],
    b: Annotated[str, typer.Argument(help="Another.")],
    far: Annotated[
        float | None, typer.Option(help="A FAR that the file stores. Unset, the lowest.")
    ] = None,
    detector: DetectorOption = None,
    whole_images: Annotated[
        bool, typer.Option("--whole-images", help="The images are aligned, at another size.")
    ] = False,
    device: DeviceOption = "auto",
    network: NetworkOption = None,
    bgr: BgrOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Tell whether two images show the same person."""
    from oneflow_face.inference.compare import Comparer
    from oneflow_face.inference.detector import open_detector
    from oneflow_face.inference.framing import framed_for
    from oneflow_face.inference.model import open_model
    from oneflow_face.system.local_copy import local_file
    from oneflow_face.weights.open import choose_model
    from oneflow_face.weights.source import ModelSource

    if detector and whole_images:
        raise UserError("--detector finds faces and --whole-images does not. Choose one.")
    chosen = choose_model(model)
    opened = open_model(ModelSource(chosen.path, network, bgr), device)
    finder = None if detector is None else open_detector(detector, device)
    compare = Comparer(opened, framed_for(opened, finder), whole_images=whole_images)
    result = compare(local_file(a), local_file(b), far)
    result["step"] = opened.step if chosen.step is None else chosen.step
    print_result(result, _describe(result), as_json=as_json)


def _describe(result: dict[str, Any]) -> str:
    if result["same"] is None:
        text = (
            "The cosine is {cosine:.4f}. The model stores no threshold to judge it by; "
            "`export --thresholds-from SET` writes a file that does."
        )
    else:
        verdict = "The same person" if result["same"] else "Not accepted as the same person"
        text = verdict + ": the cosine is {cosine:.4f}, and FAR {far:g} needs over {threshold:.4f}."
    return text.format_map(result)
