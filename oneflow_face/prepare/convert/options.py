"""What `convert` is asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.errors import UserError

Shares = tuple[float, float, float]

DEFAULT_IMAGE_SIZE = 112

_ONLY_FOR_PARTS = ("num_parts", "suffix_length", "shuffle", "split_by")


@dataclass(frozen=True)
class ConvertOptions:
    """The options of docs/datasets.md. The command checks their ranges."""

    to: str = "ofrecord"
    num_parts: int | None = None
    suffix_length: int = 5
    shuffle: bool = True
    seed: int = 0
    image_size: int | None = None
    reading: SourceOptions = DEFAULT_OPTIONS
    min_images: int = 1
    renumber: bool = False
    split: str | Sequence[float] | None = None
    split_by: str = "identity"
    overwrite: bool = False
    detector: str | Path | None = None
    fixes: Path | None = None

    def __post_init__(self) -> None:
        if not self.shares and self.split_by != "identity":
            raise UserError("--split-by needs shares too. Add --split 0.9,0.05,0.05 or the like.")
        for name in _ONLY_FOR_PARTS:
            if self.to != "ofrecord" and getattr(self, name) != getattr(ConvertOptions, name):
                flag = "--no-shuffle" if name == "shuffle" else "--" + name.replace("_", "-")
                raise UserError(f"{flag} is for OFRecord. Drop it, or drop --to {self.to}.")

    @property
    def shares(self) -> Shares | None:
        """Parse `split` into the shares of training, validation and test, which add up to 1."""
        if (split := self.split) is None:
            return None
        try:
            shares = [
                float(share) for share in (split.split(",") if isinstance(split, str) else split)
            ]
        except ValueError:
            shares = []
        total = sum(shares)
        adds_up = any(math.isclose(total, whole, rel_tol=1e-3) for whole in (1, 100))
        if not (len(shares) in (2, 3) and adds_up and shares[0] > 0 and min(shares) >= 0):
            raise UserError(
                f"--split {split} is not shares for training, validation and test. "
                "Give two or three numbers that add up to 1, such as 0.9,0.05,0.05."
            )
        return shares[0] / total, shares[1] / total, sum(shares[2:]) / total

    @property
    def held_out_names(self) -> list[str]:
        """List the files or folders that the validation and test splits may be written to."""
        suffix = ".bin" if self.split_by == "identity" else ""
        return [name + suffix for name in SPLITS[1:]] if self.split is not None else []
