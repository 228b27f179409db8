"""The state that a job starts from: a checkpoint, trained weights, or the seed."""

import logging
from dataclasses import dataclass
from pathlib import Path

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.shard import Shard
from oneflow_face.data.loader.training_data import TrainingData
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.interface import Engine
from oneflow_face.engines.select import open_engine
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext
from oneflow_face.training import fine_tuning
from oneflow_face.training.checkpoints import loading, resuming
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights.checkpoint import Manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    engine: Engine
    state: Manifest
    """Where the run stands, with this job's settings."""
    resumed_from: Path | None = None


def find_checkpoints(
    settings: Settings, run: RunFolder | None, context: RankContext
) -> list[tuple[Path, Manifest]]:
    """Rank 0's candidates for resuming, on every rank."""
    found = resuming.whole_manifests(resuming.candidates(settings, run)) if run else []
    told = context.group.announce([(str(path), manifest.model_dump()) for path, manifest in found])
    return [(Path(path), Manifest.model_validate(fields)) for path, fields in told]


def start_job(
    settings: Settings,
    training_data: TrainingData,
    shard: Shard,
    context: RankContext,
    checkpoints: list[tuple[Path, Manifest]],
) -> Start:
    state = Manifest(
        step=0,
        position=0,
        num_classes=training_data.num_classes,
        model=spec_from_settings(settings),
        fingerprint=training_data.fingerprint,
        settings=settings.model_dump(mode="json"),
    )
    if checkpoints:
        return _resume(settings, training_data, shard, context, state, checkpoints)

    spec, weights = state.model, None
    if source := settings.model_load_dir:
        trained, weights = fine_tuning.share_weights(source, settings.network, context.group)
        spec = fine_tuning.inherit(spec, trained)
    engine = open_engine(settings, spec, context, shard, training_data.num_classes)
    if weights is not None:
        try:
            engine.load_weights(weights)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        log.info("The backbone is loaded in full from %s. Head and schedule are new.", source)
    width = settings.embedding_size * settings.sub_centres
    for first, centres in initial_centres(shard, width, settings.seed):
        engine.load_rows(first, {"centres": centres})
    if settings.head_init == "mean":
        fine_tuning.centre_on_means(settings, training_data, engine, shard, context)
    return Start(engine, state.model_copy(update={"model": spec}))


def _resume(
    settings: Settings,
    training_data: TrainingData,
    shard: Shard,
    context: RankContext,
    state: Manifest,
    checkpoints: list[tuple[Path, Manifest]],
) -> Start:
    latest = checkpoints[0][1]
    resuming.check_fit(settings, state.model, training_data, latest)
    spec = fine_tuning.inherit(state.model, latest.model)
    engine = open_engine(settings, spec, context, shard, training_data.num_classes)
    path, saved = resuming.load_latest(
        checkpoints, lambda path, manifest: loading.load(path, manifest, engine, shard, context)
    )
    log.info("Resuming from %s.", path)
    resuming.list_changes(settings, training_data, saved)
    kept = {"step": saved.step, "position": saved.position, "bad_images": saved.bad_images}
    return Start(engine, state.model_copy(update={"model": spec, **kept}), path)
