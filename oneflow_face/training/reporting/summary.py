"""What the log says about a job before its first step."""

import logging
from collections.abc import Iterator

from oneflow_face.config.losses import loss_named
from oneflow_face.config.settings import DataSettings, HeadSettings, OptimiserSettings, Settings
from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.datasets.origins import read_origins
from oneflow_face.data.formats.dataset_folder import read_dataset_manifest
from oneflow_face.data.loader.draw import source_shares
from oneflow_face.data.loader.training_data import StoredImages, TrainingData
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Teacher
from oneflow_face.errors import UserError
from oneflow_face.training.init.inputs import Inputs
from oneflow_face.training.schedule import Schedule

log = logging.getLogger(__name__)


def log_job(
    settings: Settings, inputs: Inputs, schedule: Schedule, engine: str, teacher: Teacher | None
) -> None:
    training_data, shard = inputs.training_data, inputs.shard
    source = "synthetic" if settings.use_synthetic_data else settings.ofrecord_path
    steps = schedule.total_steps
    for line in (
        f"Data: {len(training_data):,} images of {_classes(training_data)} ({source}).",
        *_draw(settings, inputs),
        f"Model: {settings.network}, width {settings.embedding_size}, {_loss(settings)}.",
        f"Head: {_head(settings, shard, settings.global_batch)}{_head_rate(settings, schedule)}.",
        *([f"Teacher: {_teacher(settings, teacher)}."] if teacher else []),
        f"Engine: {engine}, on {settings.world_size} rank(s).",
        *_batch(settings),
        f"Run: {steps:,} steps, {schedule.epoch(steps):.4g} epochs, global batch "
        f"{settings.global_batch}, peak learning rate {_rate(settings, schedule)}, "
        f"in {settings.output}.",
    ):
        log.info("%s", line)


def _batch(settings: Settings) -> Iterator[str]:
    """Say how the global batch is shared, unless that is as `batch_size` and `gradient_acc` say."""
    if settings.global_batch == settings.batch_size * settings.gradient_acc * settings.world_size:
        return
    spare = settings.rank_batch * settings.world_size - settings.global_batch
    yield (
        f"Batch: the global batch is {settings.global_batch}, so each rank takes "
        f"{settings.passes} pass(es) of {settings.pass_batch}"
        + (f", with {spare} spare place(s) of weight zero in all." if spare else ".")
    )


def _classes(training_data: TrainingData) -> str:
    used = rows = training_data.num_classes
    if isinstance(training_data, StoredImages):
        used = len(count_labels(training_data.dataset.labels)[0])
    return f"{used:,} classes" + (f", in a head of {rows:,}" if rows > used else "")


def _draw(settings: DataSettings, inputs: Inputs) -> Iterator[str]:
    """Describe an uneven draw, and the sources of a merged dataset."""
    dataset, draw = inputs.dataset, inputs.training_data.draw
    if draw and settings.class_balance:
        power = 1 - settings.class_balance
        how = f"a person of n images has the weight n^{power:g}" if power else "all people equally"
        yield f"Draw: {how}."
    if not dataset or len(read_dataset_manifest(dataset.root).get("sources", ())) < 2:
        return
    try:
        origins = read_origins(dataset)
    except UserError:  # The user's own classes.csv need not name the sources.
        return
    for source, *shares in zip(
        origins.sources, *source_shares(dataset, origins, draw), strict=True
    ):
        images, drawn = (f"{100 * share:.3g}%" for share in shares)
        yield f"Source: {source} has {images} of the images, and {drawn} of the draw."


def _loss(settings: HeadSettings) -> str:
    keys = loss_named(settings.loss).keys
    numbers = ", ".join(f"{key.rpartition('_')[2]}={getattr(settings, key):g}" for key in keys)
    return f"{settings.loss} loss ({numbers})" if keys else f"plain {settings.loss} loss"


def _teacher(settings: Settings, teacher: Teacher) -> str:
    kind = "run by onnxruntime" if callable(teacher.model) else teacher.model[0].network
    text = f"{settings.teacher} ({kind}), weight {settings.teacher_weight:g}"
    if teacher.image_size != settings.image_size:
        text += f", on images resized to {teacher.image_size} pixels"
    if teacher.embedding_size != settings.embedding_size:
        text += f", through a learned projection to width {teacher.embedding_size}"
    return text


def _rate(settings: OptimiserSettings, schedule: Schedule) -> str:
    if settings.optimizer != "muon":
        return f"{schedule.peak_lr:g} ({settings.optimizer})"
    muon_lr = settings.muon_lr * schedule.peak_lr / settings.lr
    return f"{muon_lr:g} (muon) and {schedule.peak_lr:g} (adamw)"


def _head_rate(settings: OptimiserSettings, schedule: Schedule) -> str:
    """Describe the head's optimiser and rate, unless they are the backbone's."""
    if settings.head_optimizer == "same" and not settings.head_lr:
        return ""
    same = "adamw" if settings.optimizer == "muon" else settings.optimizer
    rule = same if settings.head_optimizer == "same" else settings.head_optimizer
    return f"; peak learning rate {schedule.peak_head_lr:g} ({rule})"


def _head(settings: HeadSettings, shard: Shard, global_batch: int) -> str:
    if not settings.model_parallel:
        return "replicated on every rank"
    split = f"split by class, up to {len(shard):,} on a rank"
    if not settings.partial_fc:
        return split
    budget = shard.budget(settings.sample_rate)
    text = f"{split}, sampling {budget:,} a step (rate {budget / len(shard):.3g})"
    most = min(global_batch, len(shard))
    if most > budget:
        text += f", or every positive if there are more (up to rate {most / len(shard):.3g})"
    return text
