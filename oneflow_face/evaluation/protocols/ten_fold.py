"""Ten-fold verification on a pair set. Images stay encoded, and ranks exchange only cosines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.pairing import check_kinds, is_balanced
from oneflow_face.data.datasets.pairs import Pairs
from oneflow_face.data.formats.pairs import PairSet
from oneflow_face.data.images.decode import ImageError
from oneflow_face.errors import UserError
from oneflow_face.evaluation.features import Extractor, Health, check_left_out, gather_rows
from oneflow_face.evaluation.interface import EvalModel, ScoringFailedError, SetOptions
from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.intervals import ClusteredSample, Estimate
from oneflow_face.evaluation.stats.trials import Sides, Trials
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

DEFAULT_FARS = (1e-3, 1e-2, 1e-1)


@dataclass(frozen=True, eq=False)
class VerificationScore:
    pairs: PairSet
    named: Pairs
    """The same pairs, with whatever names they have."""
    cosines: np.ndarray
    """One for each pair."""
    health: Health
    folds: int = 10
    fars: Sequence[float] = DEFAULT_FARS
    missing: dict[str, Any] = field(default_factory=dict)
    """The images and pairs that were left out."""

    @property
    def images(self) -> Images:
        return self.named.images

    @cached_property
    def _people(self) -> Sides | None:
        first, second = self.images.labels[self.named.rows.T]
        return (first, second) if self.images.knows_people else None

    @cached_property
    def trials(self) -> Trials:
        first, second = self.named.rows.T
        return Trials.listed(self.cosines, self.pairs.same, (first, second), self._people)

    @cached_property
    def accuracies(self) -> np.ndarray:
        """One for each fold."""
        return rates.fold_accuracies(self.cosines, self.pairs.same, self.folds)

    @cached_property
    def threshold(self) -> float:
        """A pair with a cosine above this counts as the same person."""
        return rates.best_threshold(self.cosines, self.pairs.same)

    @cached_property
    def points(self) -> rates.Points:
        same = self.pairs.same
        return {
            far: rates.too_small(far, int((~same).sum()))
            or rates.fold_operating_point(self.cosines, same, self.folds, far)
            or "no fold has both matching and non-matching pairs"
            for far in self.fars
        }

    @property
    def headline(self) -> float:
        return float(self.accuracies.mean())

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """(FAR, TAR) over all pairs, both rising from 0 to 1."""
        return rates.roc_points(self.cosines, self.pairs.same)[:2]

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": self.headline,
            "std": float(self.accuracies.std()),
            "threshold": self.threshold,
            "auc": rates.area_under(*self.roc()),
            **rates.summarise_points(self.points),
            **self.health.summary(),
        }

    def details(self) -> dict[str, Any]:
        return {
            **self.summary(),
            "pairs": len(self.cosines),
            "fold_accuracies": self.accuracies.tolist(),
            "operating_points": rates.tabulate_points(self.points),
            **self.missing,
        }

    def estimates(self) -> dict[str, Estimate]:
        hits = np.concatenate(rates.fold_hits(self.cosines, self.pairs.same, self.folds))
        pairs = np.arange(len(hits))
        return {
            "accuracy": ClusteredSample(*(self._people or (pairs, pairs))).mean(
                hits, self.headline
            ),
            "auc": replace(self.trials.auc(), value=rates.area_under(*self.roc())),
            **self.trials.tars_at(self.points),
        }

    def __str__(self) -> str:
        return (
            "accuracy {accuracy:.4f} +/- {std:.4f}, cosine threshold {threshold:.3f}, "
            "AUC {auc:.4f}, XNorm {xnorm:.2f}"
        ).format(**self.summary())


@dataclass(frozen=True)
class VerificationSet:
    name: str
    pairs: Pairs
    folds: int
    fars: Sequence[float]
    reading: SourceOptions

    @property
    def images(self) -> Images:
        return self.pairs.images

    @property
    def image_count(self) -> int:
        return self.pairs.rows.size

    def score(self, model: EvalModel) -> VerificationScore | None:
        share, rows = model.own_range(len(self.pairs.same)), self.pairs.originals[self.pairs.rows]
        own = rows[share.start : share.stop]
        second, health, left_out = self._embed(model, own[:, 1] if model.gallery else own)
        first = second
        if model.gallery:
            first, _, more = self._embed(model.gallery, own[:, 0])
            left_out |= more
        check_left_out(self.name, left_out, len(np.unique(rows)), self.reading)
        scorable = ~np.logical_or(*np.isin(rows.T, list(left_out)))
        pairs = self.pairs[scorable]
        if left_out:
            lost = f"{self.name}, without {(~scorable).sum():,} pairs whose images are left out,"
            try:
                check_kinds(pairs.same, self.folds, lost)
            except UserError as error:
                cause = next(iter(left_out.values()))
                raise ScoringFailedError(f"{error} The first such image is {cause}.") from error
        cosines = [
            float(np.dot(*unit(np.stack([first[one], second[other]]))))
            for one, other in own[scorable[share.start : share.stop]].tolist()
        ]
        gathered = gather_rows(model.context.group, np.array(cosines)).clip(-1, 1)
        if model.context.rank:
            return None
        unscored = self.pairs.same[~scorable]
        counts = {"matches": int(unscored.sum()), "non_matches": int((~unscored).sum())}
        if left_out and not model.option:
            log.warning(
                "{}: {matches:,} matching and {non_matches:,} non-matching pairs lack an image, "
                "and are in no figure.".format(self.name, **counts)
            )
        missing = {"left_out": list(left_out.values()), "left_out_pairs": counts}
        return VerificationScore(
            *(pairs.as_set(self.name), pairs, gathered, health, self.folds, self.fars),
            missing=missing if left_out else {},
        )

    def _embed(
        self, model: EvalModel, rows: np.ndarray
    ) -> tuple[dict[int, np.ndarray], Health, dict[int, str]]:
        """Pairs repeat their images, and each distinct one is embedded once."""
        distinct, uses = np.unique(rows, return_counts=True)
        extractor, features = Extractor(model), dict[int, np.ndarray]()
        for loaded, batch in extractor.readable(self.images, distinct.tolist(), uses):
            features.update(zip(loaded, batch, strict=True))
        return features, extractor.health(self.name), extractor.left_out(self.name, scaling=False)


def open_verification(
    name: str, pairs: Pairs, image_size: int, folds: int, options: SetOptions
) -> VerificationSet:
    """Refuse now whatever would fail when the pairs are scored."""
    images, path = pairs.images, pairs.images.path
    check_kinds(pairs.same, folds, str(path))
    if not is_balanced(pairs.same, folds, slack=0.3):
        # A fold's threshold comes from the others, which must be like it.
        pairs = pairs.balanced(folds)
    prepared = options.prepare(images)
    out = np.empty((image_size, image_size, 3), np.uint8)
    resized = 0
    for row, copies in zip(*np.unique(pairs.originals, return_counts=True), strict=True):
        try:
            resized += int(copies) * images.load(int(row), out)
        except ImageError as error:
            advice = "Replace that image." if images.kind == "list" else "Make the set again."
            raise UserError(f"{images.locate(row)}: {error}. {advice}") from error
    if resized and prepared is images:
        log.info(
            f"{path}: {resized:,} of {len(images):,} images are not {image_size}x{image_size}, "
            "and are resized to fit."
        )
    fars = options.fars or DEFAULT_FARS
    return VerificationSet(name, replace(pairs, images=prepared), folds, fars, options.reading)
