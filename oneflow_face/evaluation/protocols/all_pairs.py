"""Verification on every pair of labelled images."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.evaluation.arrays import all_gather_rows
from oneflow_face.evaluation.dot_products import DotProductScore
from oneflow_face.evaluation.features import Extractor, check_left_out
from oneflow_face.evaluation.interface import (
    PAIR_OPTIONS,
    EvalModel,
    EvaluationSet,
    Protocol,
    Score,
    ScoringFailedError,
    SetOptions,
)
from oneflow_face.evaluation.scored_pairs import ScoredPairs
from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.groups import GroupErrors
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.evaluation.stats.intervals import MIN_PEOPLE
from oneflow_face.evaluation.stats.trials import Sides, Trials
from oneflow_face.evaluation.tiles import Embedded, score_curve, score_threshold
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

MAX_IMAGES = 1_000_000
_ROUND_IMAGES = 8192
"""The features of this many images travel between the ranks at once."""
_HIGHEST_FAR = 0.1
_HEADLINE_FAR = 1e-4
_STEADY_FALSE_ACCEPTS = 10
_MANY_PAIRS = 10**9


@dataclass(frozen=True, eq=False, kw_only=True)
class AllPairsScore(Score):
    trials: Trials
    images: Images
    rows: np.ndarray
    """The rows of the images that were scored."""
    fars: list[float]

    @cached_property
    def scored_pairs(self) -> ScoredPairs:
        return ScoredPairs(self.trials, self.images)

    @cached_property
    def _too_few(self) -> str | None:
        found = len(np.unique(self.trials.matches.people[0]))
        if found >= MIN_PEOPLE:
            return None
        return f"the set is too small: {found} people have two images, and it needs {MIN_PEOPLE}"

    @cached_property
    def points(self) -> rates.Points:
        different = self.trials.non_matches.count
        return {
            far: self._too_few or rates.too_small(far, different) or self.trials.point_at(far)
            for far in self.fars
        }

    @cached_property
    def _headline_far(self) -> float | None:
        """The FAR nearest to 1e-4, which papers quote, among those with enough false accepts."""
        least = _STEADY_FALSE_ACCEPTS / self.trials.non_matches.count
        steady = [far for far in self.fars if far >= least]
        return min(steady, key=lambda far: abs(math.log(far / _HEADLINE_FAR)), default=None)

    @property
    def headline(self) -> float:
        far = self._headline_far
        return self.trials.point_at(far).tar if far else 1 - self.trials.equal_error_rate()

    @property
    def deciding_figure(self) -> str:
        return f"tar_at_far_{self._headline_far:g}" if self._headline_far else "eer"

    @property
    def _eer_threshold(self) -> float:
        return self.trials.non_matches.threshold_at(self.trials.equal_error_rate())

    @property
    def _counts(self) -> dict[str, int]:
        return {
            "images": len(self.rows),
            "people": len(np.unique(self.images.labels[self.rows])),
            "pairs": self.trials.matches.count + self.trials.non_matches.count,
        }

    def summary(self) -> dict[str, float]:
        eer = {} if self._too_few else {"eer": self.trials.equal_error_rate()}
        return {**rates.summarise_points(self.points), **eer, **self.health.summary()}

    def details(self) -> dict[str, Any]:
        eer = (
            {"notes": {"eer": self._too_few}}
            if self._too_few
            else {"eer_threshold": self._eer_threshold}
        )
        return {
            **self.summary(),
            **eer,
            **self._counts,
            "matches": self.trials.matches.count,
            "non_matches": self.trials.non_matches.count,
            "operating_points": rates.tabulate_points(self.points),
            "left_out": list(self.left_out),
            "skipped": [f"{where}: {reason}" for where, reason in self.images.skipped],
        }

    def figures(self) -> list[Figure]:
        eer = (
            Figure("eer", note=self._too_few)
            if self._too_few
            else Figure("eer", self.trials.eer(), self._eer_threshold)
        )
        return [*self.trials.tar_figures(self.points), eer]

    def sizes(self) -> list[str]:
        return [f"{count:,} {what}" for what, count in self._counts.items()]

    def __str__(self) -> str:
        if self._too_few:
            return self._too_few
        far, pairs = self._headline_far, self._counts["pairs"]
        start = f"TAR {self.headline:.4f} at FAR {far:g}, " if far else ""
        return f"{start}EER {self.trials.equal_error_rate():.4f}, on all {pairs:,} pairs"


class AllPairsSet(EvaluationSet):
    def score(self, model: EvalModel) -> AllPairsScore | None:
        embedded, lengths, health, left_out = self._embedded(model)
        if problem := _missing_kind(embedded.people):
            raise ScoringFailedError(
                f"{self.name}: without the {len(left_out):,} images that are left out, {problem}. "
                f"The first is {left_out[0]}."
            )
        different, threshold = embedded.pairs(same=False), model.threshold
        if different >= _MANY_PAIRS:
            log.info(f"{self.name}: scoring {different + embedded.pairs(same=True):,} pairs.")
        fars = list(self.options.fars or _supported_fars(different))
        highest = max([*fars, _HIGHEST_FAR])
        trials = score_curve(model, embedded, highest)
        groups: list[GroupErrors] = []
        if self.groups and threshold is not None and not model.repeats:

            def within(members: np.ndarray) -> Trials | None:
                return score_threshold(model, embedded[members[embedded.rows]], threshold)

            groups = self.groups.errors(within, threshold, embedded.rows)
        products, scale = None, 1.0
        if model.dot_products:
            scale = _restore_lengths(embedded, lengths)
            products = score_curve(replace(model, threshold=None), embedded, highest)
        if trials is None:
            return None
        score = AllPairsScore(
            trials=trials,
            images=self.images,
            rows=embedded.rows,
            health=health,
            fars=fars,
            left_out=left_out,
            groups=groups,
        )
        if products is None:
            return score
        raw = DotProductScore(
            trials=products, scale=scale, cosine_points=score.points, health=health
        )
        return replace(score, dot_products=raw)

    def _embedded(self, model: EvalModel) -> tuple[Embedded, Sides, Health, list[str]]:
        """Return the unit features, their lengths by row, the health and what is left out."""
        order = np.argsort(self.images.labels, kind="stable")
        extractor = Extractor(model)
        second, second_lengths = self._features(model, extractor, order)
        first, first_lengths = second, second_lengths
        health, left_out = extractor.health(self.name), extractor.left_out(self.name)
        if model.gallery:
            extractor = Extractor(model.gallery)
            first, first_lengths = self._features(model, extractor, order)
            extractor.health(self.name)
            left_out |= extractor.left_out(self.name, scaling=False)
        check_left_out(self.name, left_out, len(order), self.options.reading)
        embedded = Embedded(order, self.images.labels[order], first, second)
        if left_out:
            embedded = embedded[~np.isin(order, list(left_out))]
        return embedded, (first_lengths, second_lengths), health, list(left_out.values())

    def _features(
        self, model: EvalModel, extractor: Extractor, order: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give every rank the unit features in `order` and the lengths by row, zero if left out."""
        group, places = model.context.group, np.argsort(order)
        features = np.empty((len(order), 0), np.float32)
        lengths = np.zeros(len(order), np.float32)
        for start in range(0, len(order), _ROUND_IMAGES):
            some = order[start : start + _ROUND_IMAGES]
            share = model.own_range(len(some))
            batches = list(extractor.readable(self.images, some[share.start : share.stop].tolist()))
            rows = all_gather_rows(group, (loaded for loaded, _ in batches))
            found = all_gather_rows(group, (batch for _, batch in batches))
            if len(rows):
                if not features.size:
                    features = np.zeros((len(order), found.shape[1]), np.float32)
                features[places[rows]] = unit(found, np.float32)
                lengths[rows] = np.linalg.norm(found, axis=1)
        return features, lengths


def _restore_lengths(embedded: Embedded, lengths: Sides) -> float:
    """Give the features their lengths again, in place, as shares of the longest.

    Products then still lie between -1 and 1. Return the factor that makes them the true ones.
    """
    first, second = (own[embedded.rows, None] for own in lengths)
    first_longest, second_longest = float(first.max()) or 1.0, float(second.max()) or 1.0
    embedded.second[...] *= second / second_longest
    if embedded.first is not embedded.second:
        embedded.first[...] *= first / first_longest
    return first_longest * second_longest


def open_all_pairs(name: str, images: Images, options: SetOptions) -> AllPairsSet:
    if len(images) > MAX_IMAGES:
        raise UserError(
            f"{images.path} has {len(images):,} images, and all pairs are scored of at most "
            f"{MAX_IMAGES:,}. List some of them, or draw a pair set with `pairs`."
        )
    if problem := _missing_kind(images.labels):
        raise UserError(f"{images.path}: {problem}. Add images.")
    if skipped := images.skipped:
        where, reason = skipped[0]
        log.info(f"{name}: entries passed over: {len(skipped)}. The first is {where}: {reason}.")
    return AllPairsSet(name=name, images=options.prepare(images), options=options)


def _missing_kind(labels: np.ndarray) -> str | None:
    sizes = count_labels(labels)[1]
    if len(sizes) < 2:
        return "there are not two people, so there are no non-matching pairs"
    return None if sizes.max() > 1 else "nobody has two images, so there are no matching pairs"


def _supported_fars(different: int) -> list[float]:
    """Return rising powers of ten, from the smallest that allows one false accept."""
    lowest = max(len(str(different)) - 1, 1)
    return [float(f"1e-{power}") for power in range(lowest, 0, -1)]


ALL_PAIRS = Protocol(
    description="scored on all pairs",
    recognises=lambda path, reading: True,
    open=lambda name, path, options: open_all_pairs(
        name, open_images(path, options.reading), options
    ),
    options=PAIR_OPTIONS | {"--plot", "--far", "--detector", "--protocol all-pairs"},
    labelled=True,
    uses_device=True,
)
