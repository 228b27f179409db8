"""What the commands that run a trained model have in common."""

from enum import Enum
from typing import Annotated

import typer


class Device(str, Enum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[Device, typer.Option(help="`auto` takes a GPU if there is one.")]
NetworkOption = Annotated[str | None, typer.Option(help="The network of foreign weights.")]
BgrOption = Annotated[
    bool, typer.Option("--bgr", help="The model takes BGR images, and its file does not say so.")
]
DetectorOption = Annotated[
    str | None, typer.Option(help="A face detector's ONNX file, to find and align each face.")
]
