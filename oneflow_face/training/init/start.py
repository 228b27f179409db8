"""Opening a job's engine with its first state: a checkpoint, pretrained weights, or the seed."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import ROWWISE_LR, Settings
from oneflow_face.data.datasets.class_names import names_checksum, names_file_of, only_numbers
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.engines.select import open_engine
from oneflow_face.errors import UserError
from oneflow_face.system.local_copy import origin_of
from oneflow_face.training.init import resume
from oneflow_face.training.init.centres import init_centres
from oneflow_face.training.init.growth import check_resumable
from oneflow_face.training.init.inputs import Inputs
from oneflow_face.training.init.pretrained import read_pretrained
from oneflow_face.training.init.same_labels import check_synthetic, resumed_names
from oneflow_face.weights.checkpoint import Manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    engine: Engine
    state: Manifest
    """The run's step and position in the data, with this job's settings."""
    resumed_from: Path | None = None
    names_file: Path | None = None
    """The run keeps a copy of this file of class names, unless its head grows."""


def begin_job(
    settings: Settings,
    inputs: Inputs,
    context: RankContext,
    checkpoints: resume.Candidates,
    teacher: Teacher | None = None,
) -> Start:
    """Resume if there are `checkpoints`, or else start a new run. All ranks call this together."""
    growth = inputs.growth
    # Only rank 0 reads class names.
    named = growth or (inputs.dataset if context.rank == 0 else None)
    state = Manifest(
        step=0,
        position=0,
        global_batch=settings.global_batch,
        num_classes=inputs.training_data.num_classes,
        kept_classes=growth.manifest.num_classes if growth else 0,
        model=spec_from_settings(settings),
        fingerprint=inputs.training_data.fingerprint,
        names=names_checksum(named.names) if named else None,
        labels_are_ids=growth is not None and growth.ids is None,
        rowwise_lr=ROWWISE_LR,
        settings=settings.model_dump(mode="json"),
    )
    if checkpoints:
        start = _resume_run(settings, inputs, context, state, teacher, checkpoints)
    else:
        start = _begin_run(settings, inputs, context, state, teacher)
    if settings.freeze_kept_centres:
        kept, shard = start.state.kept_classes, inputs.shard
        start.engine.freeze_rows(shard.start, np.ones(len(shard.split(kept)[0]), bool))
        log.info(f"The centres of the first {kept:,} classes are frozen.")
    return start


def _resume_run(
    settings: Settings,
    inputs: Inputs,
    context: RankContext,
    state: Manifest,
    teacher: Teacher | None,
    checkpoints: resume.Candidates,
) -> Start:
    """Check that the latest checkpoint suits this job, and load the latest undamaged one."""
    path, latest = checkpoints[0]
    names_file, checksum = inputs.names_file, state.names
    check_resumable(settings, path, latest)
    resume.check_compatible(latest, state)
    if settings.use_synthetic_data:
        check_synthetic(settings.same_labels, path, latest)
    elif context.rank == 0 and inputs.dataset and not inputs.growth:
        names = resumed_names(settings.same_labels, path, latest, inputs.dataset)
        # The run keeps its own names if the dataset only numbers its classes.
        if only_numbers(inputs.dataset.names.values()) and not only_numbers(names.values()):
            names_file, checksum = names_file_of(path), names_checksum(names)

    spec = state.model.inheriting(latest.model)
    engine = open_engine(settings, spec, context, inputs.shard, state.num_classes, teacher)
    path, saved = resume.load_latest(checkpoints, engine, inputs.shard, context)
    log.info("Resuming from %s.", origin_of(path))
    resume.log_changes(saved, state)
    resumed = {
        "model": spec,
        "step": saved.step,
        "position": saved.position,
        "bad_images": saved.bad_images,
        "kept_classes": saved.kept_classes,
        "names": checksum or saved.names,
    }
    if saved.settings.get("head_optimizer") == "rowwise":
        resumed["rowwise_lr"] = saved.rowwise_lr
    return Start(engine, state.model_copy(update=resumed), resumed_from=path, names_file=names_file)


def _begin_run(
    settings: Settings,
    inputs: Inputs,
    context: RankContext,
    state: Manifest,
    teacher: Teacher | None,
) -> Start:
    """Start at step 0, with a backbone that is pretrained or drawn from the seed."""
    growth, spec, weights = inputs.growth, state.model, None
    if growth and settings.use_synthetic_data:
        check_synthetic(settings.same_labels, growth.checkpoint, growth.manifest)
    if source := origin_of(growth.checkpoint) if growth else settings.model_load_dir:
        spec, weights = read_pretrained(source, spec, settings, inputs.training_data, context)

    engine = open_engine(settings, spec, context, inputs.shard, state.num_classes, teacher)
    if weights is not None:
        try:
            engine.load_weights(weights)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        new = "Optimiser" if growth else "Head"
        log.info("The backbone is loaded in full from %s. %s and schedule are new.", source, new)
    init_centres(settings, inputs, engine, context)
    return Start(engine, state.model_copy(update={"model": spec}), names_file=inputs.names_file)
