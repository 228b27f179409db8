"""Top-1 and top-5 on labelled parts. Each rank ranks its own classes, so no head is gathered."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.images.decode import ImageError
from oneflow_face.errors import UserError
from oneflow_face.evaluation.features import (
    Extractor,
    Health,
    broadcast_array,
    check_left_out,
    gather_rows,
)
from oneflow_face.evaluation.interface import EvalModel, SetOptions
from oneflow_face.evaluation.stats.intervals import Estimate, mean
from oneflow_face.inference.embed import unit
from oneflow_face.inference.search import Search

log = logging.getLogger(__name__)

_TOP = 5
_ROUND_IMAGES = 8192
"""Images whose features are held at once. The centres are read once for each round."""


@dataclass(frozen=True, eq=False)
class ClassificationScore:
    places: np.ndarray
    """How many classes beat each image's own."""
    people: np.ndarray
    unreadable: int
    """Images that could not be decoded. They count as wrong."""
    health: Health

    @property
    def top1(self) -> float:
        return float(np.mean(self.places < 1))

    @property
    def top5(self) -> float:
        return float(np.mean(self.places < _TOP))

    @property
    def images(self) -> int:
        return len(self.places)

    @property
    def headline(self) -> float:
        return self.top1

    def summary(self) -> dict[str, float]:
        return {"top1": self.top1, "top5": self.top5, **self.health.summary()}

    def details(self) -> dict[str, Any]:
        return {**self.summary(), "images": self.images, "unreadable": self.unreadable}

    def estimates(self) -> dict[str, Estimate]:
        return {f"top{k}": mean(self.places < k, self.people) for k in (1, _TOP)}

    def __str__(self) -> str:
        return f"top-1 {self.top1:.4f}, top-5 {self.top5:.4f}, on {self.images:,} images"


@dataclass(frozen=True)
class LabelledSet:
    name: str
    dataset: Images
    people: np.ndarray
    """The labels as they came, which stay when the dataset takes a grown head's."""
    reading: SourceOptions = DEFAULT_OPTIONS

    @property
    def image_count(self) -> int:
        return len(self.dataset)

    def score(self, model: EvalModel) -> ClassificationScore | None:
        group = model.context.group
        extractor = Extractor(model)
        unreadable: dict[int, str] = {}

        def load(index: int, out: np.ndarray) -> None:
            try:
                self.dataset.load(index, out)
            except ImageError as error:
                unreadable[index] = f"{self.dataset.locate(index)}: {error}"
                out[...] = 0

        places = []
        for start in range(0, self.image_count, _ROUND_IMAGES):
            labels = self.dataset.labels[start : start + _ROUND_IMAGES]
            indices = [start + index for index in model.own_range(len(labels))]
            own = np.array(list(chain.from_iterable(extractor.features(indices, load))))
            features = broadcast_array(group, gather_rows(group, own))
            scores, classes = (
                gather_rows(group, best.T).T for best in _best_classes(features, model)
            )
            if group.rank == 0:
                places.append(_places(scores, classes, labels))
        health = extractor.health(self.name)
        bad = dict(
            item for items in group.all_gather_object(list(unreadable.items())) for item in items
        )
        check_left_out(self.name, bad, self.image_count, self.reading)
        return self._count_hits(np.concatenate(places), bad, health) if group.rank == 0 else None

    def _count_hits(
        self, places: np.ndarray, bad: dict[int, str], health: Health
    ) -> ClassificationScore:
        if bad:
            places[list(bad)] = _TOP
            log.warning(
                f"{self.name}: {len(bad):,} images cannot be read, and count as wrong. "
                f"The first is {bad[min(bad)]}."
            )
        return ClassificationScore(places, self.people, len(bad), health)


def open_labelled(
    name: str, dataset: Images, num_classes: int | None, options: SetOptions
) -> LabelledSet:
    if num_classes is not None and dataset.num_classes > num_classes:
        raise UserError(
            f"{dataset.path} has labels up to {dataset.num_classes - 1}, but the head has "
            f"{num_classes} classes. Top-1 needs the people that the model was trained on. For "
            "others, use `--protocol all-pairs` (`val_protocol` in a config)."
        )
    # A head's own images are scored as they were trained on, so no detector is used.
    replace(options, detect=None).prepare(dataset)
    return LabelledSet(name, dataset, dataset.labels, options.reading)


def _best_classes(features: np.ndarray, model: EvalModel) -> tuple[np.ndarray, np.ndarray]:
    """The scores and ids (images, 6) of the best of this rank's classes, padded with id -1.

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
    """How many other candidates score at least as well as the true class, so a tie is a miss."""
    is_true = classes == labels[:, None]
    true_score = np.where(is_true, scores, -np.inf).max(axis=1, keepdims=True)
    return ((scores >= true_score) & ~is_true).sum(axis=1)
