"""What each rank of `eval` does. The run that a model came from gives its sets and its head."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.json_file import read_saved
from oneflow_face.config.losses import LOSSES
from oneflow_face.config.settings import LaunchSettings, ValidationSettings
from oneflow_face.data.datasets.class_names import check_checkpoint_names
from oneflow_face.data.loader.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.evaluation.classification import LabelledSet, is_labelled
from oneflow_face.evaluation.ijb import IjbScore
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.plot import plot_roc
from oneflow_face.evaluation.validation import find_sets, open_validation, score_sets
from oneflow_face.evaluation.verification import VerificationScore
from oneflow_face.inference.model import open_model
from oneflow_face.ranks.context import RankContext
from oneflow_face.system.console import progress
from oneflow_face.weights import run_files
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest, read_manifest, read_rows
from oneflow_face.weights.open import Chosen, checkpoint_of, choose_model

log = logging.getLogger(__name__)


class EvalSettings(LaunchSettings, ValidationSettings):
    """The sections that `eval` reads."""


def evaluate(
    settings: EvalSettings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Score `arguments["model"]` on `val_targets`, or else on the sets of the model's run.

    The other arguments are `network`, `device`, `fars` and `plot`.
    """
    chosen = _choose_together(arguments["model"], context)
    path, plot = chosen.path, arguments["plot"]
    settings, folder = _with_sets_of_run(settings, path)
    labelled = [is_labelled(found) for found in find_sets(settings, folder).values()]
    if plot and all(labelled):
        raise UserError("labelled parts have no ROC curve. Add a pair set, or leave out --plot.")

    centres, num_classes, normalised = None, None, True
    if any(labelled):
        checkpoint, manifest = _head_of(path)
        centres = partial(_read_centres, checkpoint, manifest, context)
        num_classes, normalised = manifest.num_classes, LOSSES[manifest.settings["loss"]].normalised
    model = open_model(path, arguments["network"], arguments["device"], context.local_rank)
    sets = open_validation(settings, folder, model.image_size, num_classes, arguments["fars"])
    for each in sets:
        if isinstance(each, LabelledSet):
            check_checkpoint_names(checkpoint, manifest, each.dataset)

    # Every image is embedded twice, and each rank's progress stands for that of all.
    with progress("Embedding", 2 * sum(each.image_count for each in sets)) as advance:

        def embed(images: np.ndarray) -> np.ndarray:
            advance(len(images) * context.size)
            return model.embed(images)

        sizes = model.image_size, settings.val_batch_size
        scores = score_sets(sets, EvalModel(embed, context, *sizes, centres, normalised))

    if scores and plot:
        with_curve = VerificationScore | IjbScore
        curves = {name: one.roc() for name, one in scores.items() if isinstance(one, with_curve)}
        plot_roc(Path(plot), curves)
        log.info("Wrote %s", plot)
    return {name: score.details() | {"step": chosen.step} for name, score in scores.items()}


def _choose_together(model: str, context: RankContext) -> Chosen:
    """Rank 0 chooses, as a run that is still training may save between two ranks' looks."""
    own = choose_model(model) if context.rank == 0 else None
    path, step = context.group.announce(own and (str(own.path), own.step))
    return Chosen(Path(path), step)


def _with_sets_of_run(settings: EvalSettings, model: Path) -> tuple[EvalSettings, Path | None]:
    """The settings with the run's sets if they name none, and the run's validation folder."""
    try:
        folder, targets = validation_of(model)
    except UserError as error:
        if not settings.val_targets:
            raise
        log.warning("%s Until then, sets are found only by their paths.", error)
        return settings, None
    if not (settings.val_targets or targets):
        raise UserError(f"{model} has no validation sets of its own. Name a set after the model.")
    return settings.changed(val_targets=settings.val_targets or targets), folder


def validation_of(model: Path) -> tuple[Path | None, list[str]]:
    """The validation folder and the sets of the run that `model` is, or lies in."""
    for run in [model, *model.absolute().parents][:4]:
        config = run / run_files.CONFIG
        saved = read_saved(config) if config.is_file() else {}
        if "val_targets" not in saved:
            continue  # None there, or another program's.
        if given := saved.get("val_dataset_dir"):
            root = Path(given).expanduser()
        elif data := saved.get("ofrecord_path"):
            root = _above_training_data(Path(data).expanduser())
        else:
            return None, saved["val_targets"]
        # A relative path starts where the run was launched, most likely above its folder.
        places = (base / root for base in [Path(), *run.absolute().parents])
        return next((place for place in places if place.is_dir()), root), saved["val_targets"]
    return None, []


def _above_training_data(path: Path) -> Path:
    if path.suffix.lower() == ".rec":
        return path.parent
    while path.name == "train":
        path = path.parent
    return path


def _head_of(model: Path) -> tuple[Path, Manifest]:
    if checkpoint := checkpoint_of(model):
        return checkpoint, read_manifest(checkpoint)
    raise UserError(
        f"top-1 and top-5 need the head's centres, and {model} has none. Give a run folder "
        "or a checkpoint, or make a pair set from the labelled parts with `pairs`."
    )


def _read_centres(
    checkpoint: Path, manifest: Manifest, context: RankContext
) -> Iterator[tuple[int, np.ndarray]]:
    """This rank's shard, a file at a time."""
    shard = shard_of(manifest.num_classes, context.rank, context.size)
    for first, rows in read_rows(checkpoint, manifest, shard.start, shard.stop):
        yield first, to_float32(rows["centres"])
