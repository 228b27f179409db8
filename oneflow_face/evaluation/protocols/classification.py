"""Top-1 and top-5 on labelled parts. Each rank ranks its own classes, so no head is gathered."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.class_names import (
    HeadClasses,
    checked_names,
    labelled_for,
    rests_on_labels,
    trained_classes,
)
from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.open import find_source, is_dataset, open_images
from oneflow_face.data.images.decode import ImageError
from oneflow_face.errors import UserError
from oneflow_face.evaluation.arrays import all_gather_rows, gather_rows
from oneflow_face.evaluation.features import Extractor, check_left_out
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Protocol, Score, SetOptions
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import mean
from oneflow_face.inference.embed import unit
from oneflow_face.inference.search import Search
from oneflow_face.weights.checkpoint import Manifest

log = logging.getLogger(__name__)

_TOP = 5
_ROUND_IMAGES = 8192
"""A round holds the features of this many images. The centres are read once for each round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassificationScore(Score):
    places: np.ndarray
    """For each image, how many classes beat its own."""
    people: np.ndarray
    unreadable: int
    """How many images could not be decoded. They count as wrong."""

    @property
    def top1(self) -> float:
        return float(np.mean(self.places < 1))

    @property
    def top5(self) -> float:
        return float(np.mean(self.places < _TOP))

    @property
    def headline(self) -> float:
        return self.top1

    def summary(self) -> dict[str, float]:
        return {"top1": self.top1, "top5": self.top5, **self.health.summary()}

    def details(self) -> dict[str, Any]:
        return {**self.summary(), "images": len(self.places), "unreadable": self.unreadable}

    def figures(self) -> list[Figure]:
        return [Figure(f"top{k}", mean(self.places < k, self.people)) for k in (1, _TOP)]

    def sizes(self) -> list[str]:
        return [f"{len(self.places):,} images"]

    def __str__(self) -> str:
        return f"top-1 {self.top1:.4f}, top-5 {self.top5:.4f}, on {len(self.places):,} images"


@dataclass(frozen=True, kw_only=True)
class LabelledSet(EvaluationSet):
    people: np.ndarray
    """The original labels. They stay when `images` is given the class ids of a grown head."""

    def for_head(self, checkpoint: Path, manifest: Manifest) -> "LabelledSet":
        images = labelled_for(checkpoint, manifest, self.images)
        head = (
            trained_classes(checkpoint, manifest)
            if manifest.kept_classes
            else HeadClasses.of(
                checkpoint, manifest, checked_names(checkpoint, manifest, self.images)
            )
        )
        vouched = self.options.validated_on == head.fingerprint
        if not (self.options.same_labels or labels_are_known(head, self.images, vouched=vouched)):
            raise UserError(
                f"{self.images.path} is no split of the dataset that {checkpoint} was trained on, "
                "and no names show whether their labels are the same people. If each label is the "
                "same person in both, add --same-labels. For other people, use "
                "`--protocol all-pairs`."
            )
        return replace(self, images=images)

    def score(self, model: EvalModel) -> ClassificationScore | None:
        group = model.context.group
        extractor = Extractor(model)
        unreadable: dict[int, str] = {}

        def load(index: int, out: np.ndarray) -> None:
            try:
                self.images.load(index, out)
            except ImageError as error:
                unreadable[index] = f"{self.images.locate(index)}: {error}"
                out[...] = 0

        places = []
        for start in range(0, self.image_count, _ROUND_IMAGES):
            labels = self.images.labels[start : start + _ROUND_IMAGES]
            indices = [start + index for index in model.own_range(len(labels))]
            features = all_gather_rows(group, extractor.features(indices, load))
            scores, classes = (
                gather_rows(group, best.T).T for best in _best_classes(features, model)
            )
            if group.rank == 0:
                places.append(_places(scores, classes, labels))
        health = extractor.health(self.name)
        bad = dict(
            item for items in group.all_gather_object(list(unreadable.items())) for item in items
        )
        check_left_out(self.name, bad, self.image_count, self.options.reading)
        if group.rank:
            return None
        ranked = np.concatenate(places)
        if bad:
            ranked[list(bad)] = _TOP
        if bad and not model.repeats:
            log.warning(
                f"{self.name}: {len(bad):,} images cannot be read, and count as wrong. "
                f"The first is {bad[min(bad)]}."
            )
        return ClassificationScore(
            places=ranked, people=self.people, unreadable=len(bad), health=health
        )


def labels_are_known(head: HeadClasses, images: Images, *, vouched: bool = False) -> bool:
    """Tell whether names, or else the dataset's fingerprint, show who the labels are to the head.

    Every dataset counts from 0, so a number proves nothing. `vouched` is the answer for a set that
    has no training parts beside it to compare.
    """
    if head.was_trained_on(images) or not rests_on_labels(
        head, images, count_labels(images.labels)[0]
    ):
        return True
    beside = parts_folder(images.root / "train") if isinstance(images, OFRecordImages) else None
    return head.was_trained_on(OFRecordImages(beside)) if beside else vouched


def _open(name: str, path: Path, options: SetOptions) -> LabelledSet:
    dataset, num_classes = open_images(path, options.reading), options.num_classes
    if num_classes is not None and dataset.num_classes > num_classes:
        raise UserError(
            f"{dataset.path} has labels up to {dataset.num_classes - 1}, but the head has "
            f"{num_classes} classes. Top-1 needs the people that the model was trained on. For "
            "others, use `--protocol all-pairs` (`val_protocol` in a config)."
        )
    # A head's own images are scored as they were trained on, so no detector is used.
    replace(options, detect=None).prepare(dataset)
    return LabelledSet(name=name, images=dataset, options=options, people=dataset.labels)


def _best_classes(features: np.ndarray, model: EvalModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and ids (images, 6) of this rank's best classes, padded with id -1.

    The sixth shows whether the fifth is tied.
    """
    assert model.centres is not None
    search, size = Search(features, _TOP + 1, device=model.device), model.device.tile
    tiles = (
        (first + start, block[start : start + size])
        for first, block in model.centres()
        for start in range(0, len(block), size)
    )
    for first, centres in model.until_stopped(tiles):
        if model.normalised:
            # A row holds all of a class's sub-centres.
            centres = unit(centres.reshape(-1, features.shape[1]), np.float32).reshape(
                centres.shape
            )
        search.add(centres, first + np.arange(len(centres)))
    return search.nearest.scores, search.nearest.rows


def _places(scores: np.ndarray, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Count the other classes that score at least as well as the true one, so a tie is a miss."""
    is_true = classes == labels[:, None]
    true_score = np.where(is_true, scores, -np.inf).max(axis=1, keepdims=True)
    return ((scores >= true_score) & ~is_true).sum(axis=1)


TOP_1 = Protocol(
    description="scored by top-1",
    recognises=lambda path, reading: (
        is_dataset(path) and not find_source(path, reading).has_a_folder_per_person
    ),
    open=_open,
    options=frozenset({"--same-labels"}),
    labelled=True,
    needs_head=True,
    uses_device=True,
)
