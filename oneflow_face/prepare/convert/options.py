"""The choices that `convert` takes. docs/datasets.md explains each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.splits import checked_shares

_RANGES = {
    "num_parts": (1, 100_000),
    "suffix_length": (1, 20),
    "image_size": (16, 1024),
    "min_images": (1, 2**31),
    "seed": (0, 2**63),
}
_CHOICES = {"to": ("ofrecord", "rec", "folders"), "split_by": ("identity", "image")}
_ONLY_FOR_PARTS = ("num_parts", "suffix_length", "shuffle", "split_by")


@dataclass(frozen=True)
class ConvertOptions:
    to: str = "ofrecord"
    num_parts: int | None = None
    suffix_length: int = 5
    shuffle: bool = True
    seed: int = 0
    image_size: int | None = None
    landmarks: Path | None = None
    root: Path | None = None
    source_prefix: str = "part-"
    min_images: int = 1
    renumber: bool = False
    split: str | Sequence[float] | None = None
    split_by: str = "identity"
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise UserError(f"{_flag(name)} is {value}. Give a number from {low} to {high}.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{_flag(name)} is {value!r}. Give one of {', '.join(choices)}.")
        if self.split is not None:
            checked_shares(self.split)
        elif self.split_by != "identity":
            raise UserError("--split-by needs shares too. Add --split 0.9,0.05,0.05 or the like.")
        for name in _ONLY_FOR_PARTS:
            if self.to != "ofrecord" and getattr(self, name) != getattr(ConvertOptions, name):
                raise UserError(f"{_flag(name)} is for OFRecord. Drop it, or drop --to {self.to}.")


def _flag(name: str) -> str:
    return "--no-shuffle" if name == "shuffle" else "--" + name.replace("_", "-")
