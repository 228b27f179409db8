"""Ten-fold verification on a pair set. Images stay encoded, and ranks exchange only cosines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.pairing import check_kinds, is_balanced
from oneflow_face.data.formats.pairs import PairSet, read_pair_set
from oneflow_face.data.images.decode import ImageError, decode_into
from oneflow_face.errors import UserError
from oneflow_face.evaluation import metrics
from oneflow_face.evaluation.features import Extractor, Health, gather_rows
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

DEFAULT_FARS = (1e-3, 1e-2, 1e-1)


@dataclass(frozen=True, eq=False)
class VerificationScore:
    pairs: PairSet
    cosines: np.ndarray
    """One for each pair."""
    health: Health
    folds: int = 10
    fars: Sequence[float] = DEFAULT_FARS

    @cached_property
    def accuracies(self) -> np.ndarray:
        """One for each fold."""
        return metrics.fold_accuracies(self.cosines, self.pairs.same, self.folds)

    @cached_property
    def threshold(self) -> float:
        """A pair with a cosine above this counts as the same person."""
        return metrics.best_threshold(self.cosines, self.pairs.same)

    @cached_property
    def points(self) -> metrics.Points:
        same = self.pairs.same
        return {
            far: metrics.too_small(far, int((~same).sum()))
            or metrics.fold_operating_point(self.cosines, same, self.folds, far)
            or "no fold has both matching and non-matching pairs"
            for far in self.fars
        }

    @property
    def headline(self) -> float:
        return float(self.accuracies.mean())

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """(FAR, TAR) over all pairs, both rising from 0 to 1."""
        return metrics.roc_points(self.cosines, self.pairs.same)[:2]

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": self.headline,
            "std": float(self.accuracies.std()),
            "threshold": self.threshold,
            "auc": metrics.area_under(*self.roc()),
            **metrics.summarise_points(self.points),
            **self.health.summary(),
        }

    def details(self) -> dict[str, Any]:
        return {
            **self.summary(),
            "pairs": len(self.cosines),
            "fold_accuracies": self.accuracies.tolist(),
            "operating_points": metrics.tabulate_points(self.points),
        }

    def __str__(self) -> str:
        return (
            "accuracy {accuracy:.4f} +/- {std:.4f}, cosine threshold {threshold:.3f}, "
            "AUC {auc:.4f}, XNorm {xnorm:.2f}"
        ).format(**self.summary())


@dataclass(frozen=True)
class VerificationSet:
    name: str
    pairs: PairSet
    folds: int
    fars: Sequence[float]

    @property
    def image_count(self) -> int:
        return len(self.pairs.images)

    def score(self, model: EvalModel) -> VerificationScore | None:
        share = model.share(len(self.pairs.same))
        # Pair sets repeat their images, and each distinct one is embedded once.
        seen: dict[bytes, int] = {}
        firsts = [
            seen.setdefault(sha256(self.pairs.images[index]).digest(), index)
            for index in range(2 * share.start, 2 * share.stop)
        ]
        distinct, places, uses = np.unique(firsts, return_inverse=True, return_counts=True)
        extractor = Extractor(model)
        batches = extractor.features(distinct.tolist(), self._load, uses)
        features = list(chain.from_iterable(batches))
        cosines = [
            float(np.dot(*unit(np.stack([features[one], features[other]]))))
            for one, other in places.reshape(-1, 2).tolist()
        ]
        health = extractor.health(self.name)
        gathered = gather_rows(model.context.group, np.array(cosines)).clip(-1, 1)
        if model.context.rank:
            return None
        return VerificationScore(self.pairs, gathered, health, self.folds, self.fars)

    def _load(self, index: int, out: np.ndarray) -> None:
        decode_into(self.pairs.images[index], out)


def open_verification(
    name: str, path: Path, image_size: int, folds: int, fars: Sequence[float] | None
) -> VerificationSet:
    """Read a pair set, and refuse now whatever would fail when it is scored."""
    pairs = read_pair_set(path)
    check_kinds(pairs.same, folds, str(path))
    if not is_balanced(pairs.same, folds, slack=0.3):
        log.warning(
            f"{path}: its {folds} folds hold very different shares of matching pairs, which "
            "distorts the accuracy. `pairs` with `--balance` deals them again."
        )
    out = np.empty((image_size, image_size, 3), np.uint8)
    resized = 0
    for index, encoded in enumerate(pairs.images):
        try:
            resized += decode_into(encoded, out)
        except ImageError as error:
            raise UserError(
                f"{path}: image {index}, of pair {index // 2}: {error}. Make the set again."
            ) from error
    if resized:
        log.warning(
            f"{path}: {resized:,} of {len(pairs.images):,} images are not "
            f"{image_size}x{image_size}, and are resized to fit."
        )
    return VerificationSet(name, pairs, folds, fars or DEFAULT_FARS)
