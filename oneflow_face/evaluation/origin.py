"""What the run that a model came from adds to its evaluation: its sets and its head."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.loader.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.weights import checkpoint
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.model_file import read_model


@dataclass(frozen=True)
class SavedCentres:
    folder: Path
    manifest: checkpoint.Manifest

    def centres(self, rank: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """One rank's share, a file at a time."""
        shard = shard_of(self.manifest.num_classes, rank, size)
        for first, rows in checkpoint.read_rows(
            self.folder, self.manifest, shard.start, shard.stop
        ):
            yield first, to_float32(rows["centres"])


def validation_of(model: Path) -> tuple[Path | None, list[str]]:
    """The validation folder and the sets of the run that `model` is, or lies in."""
    for folder in [model, *model.absolute().parents][:4]:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            given, parts = config["val_dataset_dir"], config["ofrecord_path"]
            targets = list(config["val_targets"])
        except (OSError, ValueError, KeyError, TypeError):
            continue  # None there, or another program's.
        if not (given or parts):
            return None, targets
        root = Path(given or parts).expanduser()
        if not given:
            root = _above_training_data(root)
        # A relative path starts where the run was launched, most likely above its folder.
        places = (base / root for base in [Path(), *folder.absolute().parents])
        return next((place for place in places if place.is_dir()), root), targets
    return None, []


def _above_training_data(path: Path) -> Path:
    if path.suffix.lower() == ".rec":
        return path.parent
    while path.name == "train":
        path = path.parent
    return path


def head_of(model: Path) -> SavedCentres:
    """The head that was saved together with the backbone that `model` stands for."""
    folder = model.parent if model.name in (checkpoint.MODEL, checkpoint.BACKBONE) else model
    if (folder / checkpoint.MANIFEST).is_file():
        return SavedCentres(folder, checkpoint.read_manifest(folder))
    latest = checkpoint.latest_checkpoint(folder) if folder.is_dir() else None
    if latest is None:
        raise UserError(
            f"top-1 and top-5 need the head's centres, and {model} has none. Give a run folder "
            "or a checkpoint, or make a pair set from the labelled parts with `pairs`."
        )
    final = folder / checkpoint.MODEL
    if final.is_file() and not _equal(final, latest / checkpoint.BACKBONE):
        raise UserError(
            f"{final} is from another step than the head in {latest}. For top-1 and top-5, give "
            "that checkpoint as the model."
        )
    return SavedCentres(latest, checkpoint.read_manifest(latest))


def _equal(first: Path, second: Path) -> bool:
    ours, theirs = read_model(first)[1], read_model(second)[1]
    return ours.keys() == theirs.keys() and all(
        ours[key].tobytes() == theirs[key].tobytes() for key in ours
    )
