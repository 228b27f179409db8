"""Verification on every pair of labelled images."""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.errors import UserError
from oneflow_face.evaluation.features import (
    Extractor,
    Health,
    broadcast_array,
    check_left_out,
    gather_rows,
)
from oneflow_face.evaluation.interface import EvalModel, ScoringFailedError, SetOptions
from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.groups import Groups
from oneflow_face.evaluation.stats.intervals import MIN_PEOPLE, Estimate
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.evaluation.tiles import Embedded, score_curve, score_threshold
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

MAX_IMAGES = 1_000_000
_ROUND_IMAGES = 8192
"""Images whose features travel between the ranks at once."""
_HIGHEST_FAR = 0.1
_HEADLINE_FAR = 1e-4
_STEADY_FALSE_ACCEPTS = 10
_MANY_PAIRS = 10**9


@dataclass(frozen=True, eq=False)
class AllPairsScore:
    trials: Trials
    images: Images
    rows: np.ndarray
    """Those of the images that were scored."""
    health: Health
    fars: list[float]
    left_out: list[str] = field(default_factory=list)
    groups: dict[str, Any] = field(default_factory=dict)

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
        """The nearest to 1e-4, which papers quote, that does not rest on a handful of pairs."""
        least = _STEADY_FALSE_ACCEPTS / self.trials.non_matches.count
        steady = [far for far in self.fars if far >= least]
        return min(steady, key=lambda far: abs(math.log(far / _HEADLINE_FAR)), default=None)

    @property
    def headline(self) -> float:
        far = self._headline_far
        return self.trials.point_at(far).tar if far else 1 - self.trials.equal_error_rate()

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        return self.trials.roc()

    def summary(self) -> dict[str, float]:
        eer = {} if self._too_few else {"eer": self.trials.equal_error_rate()}
        return {**rates.summarise_points(self.points), **eer, **self.health.summary()}

    def details(self) -> dict[str, Any]:
        matches, non_matches = self.trials.matches.count, self.trials.non_matches.count
        eer_threshold = self.trials.non_matches.threshold_at(self.trials.equal_error_rate())
        return {
            **self.summary(),
            **(
                {"notes": {"eer": self._too_few}}
                if self._too_few
                else {"eer_threshold": eer_threshold}
            ),
            "images": len(self.rows),
            "people": len(np.unique(self.images.labels[self.rows])),
            "pairs": matches + non_matches,
            "matches": matches,
            "non_matches": non_matches,
            "operating_points": rates.tabulate_points(self.points),
            "left_out": self.left_out,
            "skipped": [f"{where}: {reason}" for where, reason in self.images.skipped],
            **self.groups,
        }

    def estimates(self) -> dict[str, Estimate]:
        if self._too_few:
            return {}
        tars = self.trials.tars_at(self.points)
        estimates = {**tars, "eer": self.trials.eer()}
        first = f"tar_at_far_{self._headline_far:g}" if self._headline_far else "eer"
        return {first: estimates[first], **estimates}

    def __str__(self) -> str:
        if self._too_few:
            return self._too_few
        far, pairs = self._headline_far, self.trials.matches.count + self.trials.non_matches.count
        start = f"TAR {self.headline:.4f} at FAR {far:g}, " if far else ""
        return f"{start}EER {self.trials.equal_error_rate():.4f}, on all {pairs:,} pairs"


@dataclass(frozen=True)
class AllPairsSet:
    name: str
    images: Images
    options: SetOptions
    groups: Groups | None = None

    @property
    def image_count(self) -> int:
        return len(self.images)

    def score(self, model: EvalModel) -> AllPairsScore | None:
        embedded, health, left_out = self._embedded(model)
        if problem := _missing_kind(embedded.people):
            raise ScoringFailedError(
                f"{self.name}: without the {len(left_out):,} images that are left out, {problem}. "
                f"The first is {left_out[0]}."
            )
        different, threshold = embedded.pairs(same=False), self.options.threshold
        if different >= _MANY_PAIRS:
            log.info(f"{self.name}: scoring {different + embedded.pairs(same=True):,} pairs.")
        fars = list(self.options.fars or _supported_fars(different))
        trials = score_curve(model, embedded, max(*fars, _HIGHEST_FAR), threshold)
        groups = {}
        if self.groups and threshold is not None:

            def within(members: np.ndarray) -> Trials | None:
                return score_threshold(model, embedded[members[embedded.rows]], threshold)

            groups = self.groups.details(within, threshold, embedded.rows)
        if trials is None:
            return None
        return AllPairsScore(trials, self.images, embedded.rows, health, fars, left_out, groups)

    def _embedded(self, model: EvalModel) -> tuple[Embedded, Health, list[str]]:
        order = np.argsort(self.images.labels, kind="stable")
        extractor = Extractor(model)
        first = second = self._features(model, extractor, order)
        health, left_out = extractor.health(self.name), extractor.left_out(self.name)
        if model.gallery:
            extractor = Extractor(model.gallery)
            first = self._features(model, extractor, order)
            extractor.health(self.name)
            left_out |= extractor.left_out(self.name, scaling=False)
        check_left_out(self.name, left_out, len(order), self.options.reading)
        embedded = Embedded(order, self.images.labels[order], first, second)
        if left_out:
            embedded = embedded[~np.isin(order, list(left_out))]
        return embedded, health, list(left_out.values())

    def _features(self, model: EvalModel, extractor: Extractor, order: np.ndarray) -> np.ndarray:
        """Unit features of the rows in `order`, on every rank. Those left out are zero."""
        group, places = model.context.group, np.argsort(order)
        features = np.empty((len(order), 0), np.float32)
        for start in range(0, len(order), _ROUND_IMAGES):
            some = order[start : start + _ROUND_IMAGES]
            share = model.own_range(len(some))
            batches = list(extractor.readable(self.images, some[share.start : share.stop].tolist()))
            own = (np.concatenate([batch[k] for batch in batches] or [[]]) for k in (0, 1))
            rows, found = (broadcast_array(group, gather_rows(group, each)) for each in own)
            if len(rows):
                if not features.size:
                    features = np.zeros((len(order), found.shape[1]), np.float32)
                features[places[rows]] = unit(found, np.float32)
        return features


def open_all_pairs(name: str, images: Images, options: SetOptions) -> AllPairsSet:
    if len(images) > MAX_IMAGES:
        raise UserError(
            f"{images.path} has {len(images):,} images, and all pairs are scored of at most "
            f"{MAX_IMAGES:,}. List some of them, or draw a pair set with `pairs`."
        )
    if problem := _missing_kind(images.labels):
        raise UserError(f"{images.path}: {problem}. Add images.")
    if skipped := images.skipped:
        log.info(
            "%s: entries passed over: %d. The first is %s: %s.", name, len(skipped), *skipped[0]
        )
    groups = options.groups.of(images) if options.groups else None
    return AllPairsSet(name, options.prepare(images), options, groups)


def _missing_kind(labels: np.ndarray) -> str | None:
    sizes = count_labels(labels)[1]
    if len(sizes) < 2:
        return "there are not two people, so there are no non-matching pairs"
    return None if sizes.max() > 1 else "nobody has two images, so there are no matching pairs"


def _supported_fars(different: int) -> list[float]:
    """Rising powers of ten, from the last that allows one false accept."""
    lowest = max(len(str(different)) - 1, 1)
    return [float(f"1e-{power}") for power in range(lowest, 0, -1)]
