"""A model as the user named it: its path, and what they said that its file does not record."""

from dataclasses import dataclass, replace
from pathlib import Path

MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".onnx")
WEIGHTS_IN_FOLDERS = ("model.pt", "backbone.pth", "checkpoint_gpu_0.pt")
"""The files that stand for another trainer's output folder, in order of preference."""


@dataclass(frozen=True)
class OptionNames:
    """How the user describes a model in one place, so that a message can name their own option."""

    network: str
    """A template, which takes the network's name."""
    bgr: str = ""
    rgb: str = ""
    """Each is empty where the user has no such option."""


COMMAND_OPTIONS = OptionNames("--network {}", "--bgr", "--rgb")
OTHER_MODEL_OPTIONS = OptionNames("--other-network {}", "--other-bgr", "--other-rgb")
PYTHON_KEYWORDS = OptionNames('network="{}"', "bgr=True", "bgr=False")
JOB_SETTINGS = OptionNames("network={}")
# These have no option for the network, and so point to a command that has.
TEACHER_SETTINGS = OptionNames("`export --network {}`", "teacher_bgr")
NO_OPTIONS = OptionNames("`export --network {}`")


@dataclass(frozen=True)
class ModelSource:
    """The input's scaling is not among these fields, as the file or its maker always implies it."""

    path: Path
    """A file, a run or a checkpoint. It may be written with `~`, `RUN:best` or as a URL."""
    network: str | None = None
    """The weights must agree with it. A `module:function` is only run if it is named here."""
    bgr: bool | None = None
    """Whether the network takes BGR. None means that the user did not say."""
    options: OptionNames = COMMAND_OPTIONS

    def at(self, path: Path) -> "ModelSource":
        """Return the same model at the path that its name was resolved to."""
        return replace(self, path=path)

    def network_option(self, network: str) -> str:
        """Return what the user would type to name `network`."""
        return self.options.network.format(network)
