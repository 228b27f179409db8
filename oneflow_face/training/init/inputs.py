"""A job's images and validation sets, with their true counts, checked before anything starts."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from oneflow_face.config.settings import DataSettings, Settings
from oneflow_face.data.datasets.class_names import HeadClasses, check_names, known_ids, relabelled
from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.open import Source, find_source
from oneflow_face.data.datasets.options import SourceOptions, pointing_to_convert
from oneflow_face.data.datasets.stage import stage
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.data.formats.dataset_folder import read_dataset_manifest
from oneflow_face.data.loader.draw import open_draw
from oneflow_face.data.loader.training_data import StoredImages, SyntheticImages, TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group, require_same
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.select import held_shard
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvaluationSet
from oneflow_face.evaluation.protocols.classification import LabelledSet, labels_are_known
from oneflow_face.evaluation.validation import open_validation
from oneflow_face.prepare.as_parts import as_parts
from oneflow_face.training.init.growth import Growth, broadcast_growth, broadcast_ids, find_growth
from oneflow_face.weights.checkpoint import Manifest

log = logging.getLogger(__name__)

_SYNTHETIC_EPOCH_STEPS = 1000
_MOST_MISSING = 0.01
"""The share of `num_image` that may be missing, as published counts are seldom exact."""


@dataclass(frozen=True)
class Inputs:
    training_data: TrainingData
    shard: Shard
    sets: list[EvaluationSet]
    names_file: Path | None
    dataset: OFRecordImages | None = None
    """The training parts where they are stored, and not their copy in `stage_dir`."""
    growth: Growth | None = None


def open_inputs(
    settings: Settings, context: RankContext, resumed: tuple[Path, Manifest] | None = None
) -> Inputs:
    """Open the data on every rank, and check that all ranks have the same.

    `resumed` is the checkpoint that the job will resume, if any. Only rank 0 needs it.
    """
    dataset = folder = growth = None
    if source := find_training_set(settings, settings.stage_dir):
        dataset = _training_parts(source, settings.image_size)
        # Validation sets lie with the user's own files, and not with a copy of them.
        folder = dataset.root if source.reader is OFRecordImages else source.folder
    if settings.head_init == "keep":
        if context.rank == 0:
            growth = find_growth(settings, dataset, resumed)
        growth = broadcast_growth(growth, context.group)
    training_data = open_training_data(settings, dataset, growth)
    if len(training_data) < settings.global_batch:
        raise UserError(
            f"the dataset has {len(training_data)} images, fewer than one global batch of "
            f"{settings.global_batch}. Lower batch_size, global_batch_size or the number of ranks."
        )
    shard = held_shard(settings, training_data.num_classes, context)
    label_limit = None if growth else training_data.num_classes
    with pointing_to_convert():
        sets = open_validation(settings, folder, settings.image_size, label_limit)
    facts = {"the dataset's fingerprint": training_data.fingerprint, "its size": len(training_data)}
    facts |= {f"the size of {each.name}": each.image_count for each in sets}
    if training_data.draw:
        facts["the checksum of the people's weights in the draw"] = training_data.draw.checksum
    require_same(context.group, facts, "Copy the same data to every node.")
    names_file = dataset.names_file if dataset and not growth else None
    top_1_sets = [each.images for each in sets if isinstance(each, LabelledSet)]
    if growth:
        head = growth.classes(training_data.fingerprint)
        sets = [_with_class_ids(each, head, context.group) for each in sets]
    if top_1_sets and dataset and context.rank == 0:
        if not growth:
            head = HeadClasses(
                names=dataset.names,
                count=training_data.num_classes,
                origin=dataset.path,
                fingerprint=training_data.fingerprint,
                labels_are_ids=True,
            )
        for images in top_1_sets:
            if names_file:
                check_names(dataset.names, names_file, images)
            _check_same_people(settings, head, images, folder, resumed and resumed[1])
    return Inputs(training_data, shard, sets, names_file, dataset, growth)


def _check_same_people(
    settings: Settings,
    head: HeadClasses,
    images: Images,
    folder: Path | None,
    saved: Manifest | None,
) -> None:
    """Refuse a top-1 set whose numbered labels may be other people than the head's classes."""
    in_dataset = folder is not None and images.path.resolve().is_relative_to(folder.resolve())
    if settings.same_labels or labels_are_known(head, images, vouched=in_dataset):
        return
    # A run that was already validated like this has had its answer.
    if saved:
        now = settings.model_dump(mode="json")
        keys = ("val_targets", "val_dataset_dir", "val_protocol")
        if saved.fingerprint == head.fingerprint and all(
            saved.settings.get(key, now[key]) == now[key] for key in keys
        ):
            return
    raise UserError(
        f"{images.path} is no split of the training set, and no names show whether their labels "
        "are the same people. If each label is the same person in both, add same_labels=True. "
        "For other people, set val_protocol=all-pairs."
    )


def _with_class_ids(each: EvaluationSet, head: HeadClasses, group: Group) -> EvaluationSet:
    if not isinstance(each, LabelledSet):
        return each
    ids = broadcast_ids(known_ids(head, each.images) if group.rank == 0 else None, group)
    return replace(each, images=relabelled(each.images, ids))


def find_training_set(settings: DataSettings, stage_dir: str | None = None) -> Source | None:
    """Find what `ofrecord_path` names, or return None if the data is synthetic.

    Parts at a URL are fetched into `stage_dir`, or else into the cache.
    """
    if settings.use_synthetic_data:
        return None
    if not settings.ofrecord_path:
        raise UserError(
            "ofrecord_path is not set. Give the folder that `convert` wrote, as in "
            "ofrecord_path=data/faces, or set use_synthetic_data=True."
        )
    options = SourceOptions(
        source_prefix=settings.part_name_prefix, suffix_length=settings.part_name_suffix_length
    )
    within = Path(stage_dir) if stage_dir else None
    return find_source(local_source(settings.ofrecord_path, options, within), options)


def open_training_set(settings: Settings) -> OFRecordImages | None:
    """Open the training parts where they are stored, or return None if the data is synthetic."""
    source = find_training_set(settings)
    return _training_parts(source, settings.image_size) if source else None


def _training_parts(source: Source, image_size: int) -> OFRecordImages:
    with pointing_to_convert():
        dataset = as_parts(source, image_size)
        check_cropped(dataset, image_size)
    return dataset


def open_training_data(
    settings: Settings, dataset: OFRecordImages | None, growth: Growth | None = None
) -> TrainingData:
    num_classes = growth.num_classes if growth else settings.num_classes
    if growth and settings.num_classes not in (None, num_classes):
        log.warning(
            "num_classes is %d, but head_init=keep needs %d, which is used.",
            settings.num_classes,
            num_classes,
        )
    if dataset is None:
        if num_classes is None:
            raise UserError("synthetic data needs num_classes, as in num_classes=100000.")
        count = settings.num_image or _SYNTHETIC_EPOCH_STEPS * settings.global_batch
        return SyntheticImages(count, num_classes, settings.image_size, settings.seed)
    num_classes = num_classes or dataset.num_classes
    if not growth:
        dataset.check_labels(num_classes)
        _check_classes(settings, dataset)
    _compare_counts(settings, dataset)
    draw = open_draw(settings, dataset)
    if settings.stage_dir:
        dataset = stage(dataset, settings.stage_dir)
    return StoredImages(dataset, num_classes, growth.ids if growth else None, draw)


def _compare_counts(settings: DataSettings, dataset: OFRecordImages) -> None:
    """Refuse parts that fall short of the config's counts, if nothing shows that they are whole.

    Another program's parts have no `dataset.json`, so only these counts reveal a copy cut short.
    """
    counts = {
        "num_image": (settings.num_image, len(dataset)),
        "train_data_part_num": (settings.train_data_part_num, len(dataset.parts)),
    }
    deciding, spare = (
        ("num_image", _MOST_MISSING) if settings.num_image else ("train_data_part_num", 0)
    )
    typed, true = counts[deciding]
    if typed and true < typed * (1 - spare) and not read_dataset_manifest(dataset.root):
        raise UserError(
            f"{deciding} is {typed:,}, but {dataset.path} has only {true:,}, so parts may be "
            f"missing. Copy them again or, if the data is whole, set {deciding}={true}."
        )
    for key, (typed, true) in counts.items():
        if typed not in (None, true):
            log.warning("%s is %d, but the data has %d, which is used.", key, typed, true)


def _check_classes(settings: DataSettings, dataset: OFRecordImages) -> None:
    used = count_labels(dataset.labels)[0]
    if len(used) < 2:
        raise UserError(
            f"every image in {dataset.root} has label {used[0]}. Training needs two classes, "
            "whatever num_classes is. Check the labels with `oneflow-face inspect`."
        )
    if gaps := dataset.num_classes - len(used):
        log.warning(
            "%d of the labels up to %d have no image, the first being %d. They only act as "
            "negatives; `convert --renumber` closes the gaps.",
            gaps,
            used[-1],
            np.argmax(used != np.arange(len(used))),
        )
    if settings.num_classes and settings.num_classes > dataset.num_classes:
        log.warning(
            f"num_classes is {settings.num_classes:,}, but the data has images of {len(used):,} "
            "classes. The others only act as negatives. Check the dataset, or leave num_classes "
            "unset."
        )
