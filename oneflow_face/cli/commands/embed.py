"""`oneflow-face embed`."""

from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.model_options import BgrOption, DetectorOption, DeviceOption, NetworkOption
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.errors import UserError


@reads_sources(without=("person_depth", "shared_names"))
def command(
    model: Annotated[str, typer.Argument(help="A run, RUN:best, checkpoint, weights or ONNX.")],
    source: Annotated[str, typer.Argument(help="A folder of images, a dataset, or one image.")],
    out: Annotated[Path, typer.Argument(help="NAME.npy. The names go to NAME.names.txt.")],
    mirror: Annotated[
        bool, typer.Option("--mirror", help="Add the mirror image's embedding, as eval does.")
    ] = False,
    normalise: Annotated[
        bool, typer.Option("--normalise", "--normalize", help="Scale each row to length 1.")
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, max=65536, help="Images at a time.")] = 64,
    max_bad_images: Annotated[
        int | None, typer.Option(min=0, help="Unreadable images to allow, in place of a share.")
    ] = None,
    device: DeviceOption = "auto",
    network: NetworkOption = None,
    bgr: BgrOption = None,
    detector: DetectorOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace both files.")] = False,
    as_json: JsonFlag = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> None:
    """Turn a folder or a dataset into a .npy of embeddings and a list of names."""
    from oneflow_face.data.datasets.open import check_options, find_source
    from oneflow_face.inference.detector import open_detector, with_detector
    from oneflow_face.inference.embeddings import (
        EmbedOptions,
        check_embeddings_path,
        save_embeddings,
    )
    from oneflow_face.inference.framing import framed_for
    from oneflow_face.inference.model import open_model
    from oneflow_face.weights.open import choose_model, model_files, resolve_path
    from oneflow_face.weights.source import ModelSource

    if detector and reading.whole_images:
        raise UserError("--detector finds faces and --whole-images does not. Choose one.")
    found = find_source(source, reading, labelled=False)
    check_options([found], reading, also_used=["max_missing"] if max_bad_images is None else [])
    chosen = choose_model(model)
    inputs = [found.path, *found.sidecars, *model_files(chosen.path)]
    inputs += [resolve_path(name) for name in (detector, reading.landmarks) if name]
    out = check_embeddings_path(out, inputs=inputs, overwrite=overwrite)
    finder = None if detector is None else open_detector(detector, device)
    images = found.open()
    options = EmbedOptions(
        mirror=mirror,
        normalise=normalise,
        batch_size=batch_size,
        max_bad_images=max_bad_images,
        whole_images=reading.whole_images,
        max_missing=reading.max_missing,
    )
    opened = open_model(ModelSource(chosen.path, network, bgr), device)
    step = opened.step if chosen.step is None else chosen.step
    images = with_detector(images, framed_for(opened, finder))
    result = save_embeddings(opened, images, out, options) | {"step": step}
    text = "Wrote {images:,} embeddings of {embedding_size} values to {path}, and names to {names}."
    if result["left_out"]:
        text += " Files left out: {left_out:,}."
    if step is not None:
        text += " The weights are those of step {step}."
    print_result(result, text.format_map(result), as_json=as_json)
