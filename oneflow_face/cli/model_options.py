"""What the commands that run a trained model have in common."""

from typing import Annotated, Literal

import typer

DeviceOption = Annotated[
    Literal["auto", "cpu", "cuda"], typer.Option(help="`auto` takes a GPU if there is one.")
]
NetworkOption = Annotated[str | None, typer.Option(help="The network of foreign weights.")]
BgrOption = Annotated[
    bool | None,
    typer.Option("--bgr/--rgb", help="The colours that the model takes, if its file does not say."),
]
DetectorOption = Annotated[
    str | None, typer.Option(help="A face detector's ONNX file, to find and align each face.")
]
