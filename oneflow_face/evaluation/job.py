"""What each rank of `eval` does."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.errors import JobError, UserError
from oneflow_face.evaluation.classification import is_labelled
from oneflow_face.evaluation.ijb import IjbScore
from oneflow_face.evaluation.origin import head_of, validation_of
from oneflow_face.evaluation.plot import plot_roc
from oneflow_face.evaluation.validation import (
    VerificationScore,
    find_sets,
    open_validation,
    validate,
)
from oneflow_face.inference.model import open_model
from oneflow_face.ranks.context import RankContext
from oneflow_face.system.progress import progress

log = logging.getLogger(__name__)


def evaluate(
    settings: Settings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Score `arguments["model"]` on `val_targets`, or else on the sets of the model's run.

    The other arguments, all optional, are `network`, `fars` and `plot`.
    """
    path = Path(arguments["model"]).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give a run, a checkpoint, weights or an ONNX file."
        )
    folder, run_targets = validation_of(path)
    targets = settings.val_targets or tuple(run_targets)
    if not targets:
        raise UserError(f"{path} has no validation sets of its own. Name a set after the model.")
    labelled = [is_labelled(found) for found in find_sets(targets, folder).values()]
    if arguments.get("plot") and all(labelled):
        raise UserError("labelled parts have no ROC curve. Add a pair set, or leave out --plot.")

    facts: dict[str, Any] = {"val_targets": targets}
    centres = None
    if any(labelled):
        head = head_of(path)
        facts |= {"num_classes": head.manifest.num_classes, "loss": head.manifest.settings["loss"]}
        centres = functools.partial(head.centres, context.rank, context.size)
    model = open_model(
        path,
        network=arguments.get("network"),
        device=settings.device,
        local_rank=context.local_rank,
    )
    settings = settings.model_copy(update={**facts, "image_size": model.image_size})
    sets = open_validation(settings, folder, arguments.get("fars"))

    # Every image is embedded twice, and each rank's progress stands for that of all.
    with progress("Embedding", 2 * sum(each.image_count for each in sets)) as advance:

        def embed(images: np.ndarray) -> np.ndarray:
            if context.stop.is_set():
                raise JobError("stopped before every set was scored.")
            advance(len(images) * context.size)
            return model.embed(images)

        scores = validate(sets, embed, context, settings, centres)

    if scores and arguments.get("plot"):
        with_curve = VerificationScore | IjbScore
        curves = {name: one.roc() for name, one in scores.items() if isinstance(one, with_curve)}
        plot_roc(Path(arguments["plot"]), curves)
        log.info("Wrote %s", arguments["plot"])
    return {name: score.details() for name, score in scores.items()}
