"""What the log says about a job before its first step."""

import logging

from oneflow_face.config.losses import loss_named
from oneflow_face.config.settings import HeadSettings, OptimiserSettings, Settings
from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.loader.training_data import StoredImages, TrainingData
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.interface import Teacher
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
        f"Model: {settings.network}, width {settings.embedding_size}, {_loss(settings)}.",
        f"Head: {_head(settings, shard, settings.global_batch)}{_head_rate(settings, schedule)}.",
        *([f"Teacher: {_teacher(settings, teacher)}."] if teacher else []),
        f"Engine: {engine}, on {settings.world_size} rank(s).",
        f"Run: {steps:,} steps, {schedule.epoch(steps):.4g} epochs, global batch "
        f"{settings.global_batch}, peak learning rate {schedule.peak_lr:g} "
        f"({settings.optimizer}), in {settings.output}.",
    ):
        log.info("%s", line)


def _classes(training_data: TrainingData) -> str:
    used = rows = training_data.num_classes
    if isinstance(training_data, StoredImages):
        used = len(count_labels(training_data.dataset.labels)[0])
    return f"{used:,} classes" + (f", in a head of {rows:,}" if rows > used else "")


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


def _head_rate(settings: OptimiserSettings, schedule: Schedule) -> str:
    """Describe the head's optimiser and rate, unless they are the backbone's."""
    if settings.head_optimizer == "same" and not settings.head_lr:
        return ""
    rule = settings.optimizer if settings.head_optimizer == "same" else settings.head_optimizer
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
