"""Ten-fold verification on a pair set. Images stay encoded, and ranks exchange only cosines."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.open import find_source, is_dataset
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.pairing import check_kinds, is_balanced
from oneflow_face.data.datasets.pairs import Pairs, is_pair_list, listed_pairs, packed_pairs
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.data.images.decode import ImageError
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.arrays import gather_rows
from oneflow_face.evaluation.checksum import checksum_of, image_digests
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
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.evaluation.stats.intervals import ClusteredSample
from oneflow_face.evaluation.stats.trials import Sides, Trials
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

DEFAULT_FARS = (1e-3, 1e-2, 1e-1)
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(\(l|\(lp|[(\]]\]?q")


@dataclass(frozen=True, eq=False, kw_only=True)
class VerificationScore(Score):
    shown_in_training = True

    pairs: Pairs
    cosines: np.ndarray
    folds: int = 10
    fars: Sequence[float] = DEFAULT_FARS
    left_out_pairs: dict[str, int] = field(default_factory=dict)

    @cached_property
    def _people(self) -> Sides | None:
        first, second = self.pairs.images.labels[self.pairs.rows.T]
        return (first, second) if self.pairs.images.knows_people else None

    @cached_property
    def scored_pairs(self) -> ScoredPairs:
        first, second = self.pairs.rows.T
        trials = Trials.listed(self.cosines, self.pairs.same, (first, second), self._people)
        return ScoredPairs(trials, self.pairs.images, self.threshold)

    @cached_property
    def accuracies(self) -> np.ndarray:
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

    @cached_property
    def auc(self) -> float:
        far, tar, _ = rates.roc_points(self.cosines, self.pairs.same)
        return rates.area_under(far, tar)

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": self.headline,
            "std": float(self.accuracies.std()),
            "threshold": self.threshold,
            "auc": self.auc,
            **rates.summarise_points(self.points),
            **self.health.summary(),
        }

    def details(self) -> dict[str, Any]:
        missing = {"left_out": list(self.left_out), "left_out_pairs": self.left_out_pairs}
        return {
            **self.summary(),
            "pairs": len(self.cosines),
            "fold_accuracies": self.accuracies.tolist(),
            "operating_points": rates.tabulate_points(self.points),
            **(missing if self.left_out else {}),
        }

    def figures(self) -> list[Figure]:
        hits = np.concatenate(rates.fold_hits(self.cosines, self.pairs.same, self.folds))
        trials = self.scored_pairs.trials
        return [
            self._accuracy(hits, self.headline),
            *trials.tar_figures(self.points),
            Figure("auc", replace(trials.auc(), value=self.auc)),
        ]

    def gated_figure(self, key: str) -> Figure:
        if key != "accuracy":
            return super().gated_figure(key)
        return self._accuracy(rates.steady_fold_hits(self.cosines, self.pairs.same, self.folds))

    def _accuracy(self, hits: np.ndarray, value: float | None = None) -> Figure:
        first, second = self._people or (np.arange(len(hits)),) * 2
        return Figure("accuracy", ClusteredSample(first, second).mean(hits, value))

    def with_dot_products(self, products: np.ndarray) -> "VerificationScore":
        first, second = self.pairs.rows.T
        scale = float(np.abs(products).max()) or 1.0
        trials = Trials.listed(products / scale, self.pairs.same, (first, second), self._people)
        raw = DotProductScore(
            trials=trials, scale=scale, cosine_points=self.points, health=self.health
        )
        return replace(self, dot_products=raw)

    def sizes(self) -> list[str]:
        return [f"{len(self.cosines):,} pairs"]

    def facts(self) -> list[tuple[str, str]]:
        folds = (
            f"standard deviation {self.accuracies.std():.3f}, cosine threshold {self.threshold:.3f}"
        )
        lost = f"{len(self.left_out):,} images, in {sum(self.left_out_pairs.values()):,} pairs"
        return [("Folds", folds), *([("Left out", lost)] if self.left_out else [])]

    def __str__(self) -> str:
        return (
            "accuracy {accuracy:.4f} +/- {std:.4f}, cosine threshold {threshold:.3f} with "
            "mirror images, AUC {auc:.4f}, XNorm {xnorm:.2f}"
        ).format(**self.summary())


@dataclass(frozen=True, kw_only=True)
class VerificationSet(EvaluationSet):
    pairs: Pairs

    @property
    def image_count(self) -> int:
        return self.pairs.rows.size

    def checksum(self, context: RankContext) -> str:
        digests, pairs = image_digests(self.images, context), self.pairs
        return checksum_of(
            bytes([same]) + digests[first] + digests[second]
            for (first, second), same in zip(pairs.rows.tolist(), pairs.same.tolist(), strict=True)
        )

    def score(self, model: EvalModel) -> VerificationScore | None:
        share, rows = model.own_range(len(self.pairs.same)), self.pairs.originals[self.pairs.rows]
        own = rows[share.start : share.stop]
        second, health, left_out = self._embed(model, own[:, 1] if model.gallery else own)
        first = second
        if model.gallery:
            first, _, more = self._embed(model.gallery, own[:, 0])
            left_out |= more
        check_left_out(self.name, left_out, len(np.unique(rows)), self.options.reading)
        scorable = np.isin(rows, list(left_out)).sum(axis=1) == 0
        pairs = self.pairs[scorable]
        if left_out:
            lost = f"{self.name}, without {(~scorable).sum():,} pairs whose images are left out,"
            try:
                check_kinds(pairs.same, self.options.folds, lost)
            except UserError as error:
                cause = next(iter(left_out.values()))
                raise ScoringFailedError(f"{error} The first such image is {cause}.") from error
        sides = (
            np.stack([first[one], second[other]]).astype(np.float64)
            for one, other in own[scorable[share.start : share.stop]].tolist()
        )
        scores = [(np.dot(*unit(features)), np.dot(*features)) for features in sides]
        gathered = gather_rows(model.context.group, np.array(scores))
        if model.context.rank:
            return None
        unscored = self.pairs.same[~scorable]
        counts = {"matches": int(unscored.sum()), "non_matches": int((~unscored).sum())}
        if left_out and not model.repeats:
            log.warning(
                "{}: {matches:,} matching and {non_matches:,} non-matching pairs lack an image, "
                "and are in no figure.".format(self.name, **counts)
            )
        score = VerificationScore(
            pairs=pairs,
            cosines=gathered[:, 0].clip(-1, 1),
            health=health,
            folds=self.options.folds,
            fars=self.options.fars or DEFAULT_FARS,
            left_out=list(left_out.values()),
            left_out_pairs=counts,
        )
        return score.with_dot_products(gathered[:, 1]) if model.dot_products else score

    def _embed(
        self, model: EvalModel, rows: np.ndarray
    ) -> tuple[dict[int, np.ndarray], Health, dict[int, str]]:
        """Embed each distinct image once, however many pairs it is in."""
        distinct, uses = np.unique(rows, return_counts=True)
        extractor, features = Extractor(model), dict[int, np.ndarray]()
        for loaded, batch in extractor.readable(self.images, distinct.tolist(), uses):
            features.update(zip(loaded, batch, strict=True))
        return features, extractor.health(self.name), extractor.left_out(self.name, scaling=False)


def _open(name: str, pairs: Pairs, options: SetOptions) -> VerificationSet:
    images, folds, image_size = pairs.images, options.folds, options.image_size
    assert image_size is not None
    check_kinds(pairs.same, folds, str(images.path))
    if not is_balanced(pairs.same, folds, slack=0.3):
        # A fold's threshold comes from the other folds, so all must have a like share of matches.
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
            f"{images.path}: {resized:,} of {len(images):,} images are not "
            f"{image_size}x{image_size}, and are resized to fit."
        )
    pairs = replace(pairs, images=prepared)
    return VerificationSet(name=name, images=prepared, options=options, pairs=pairs)


def _is_packed(path: Path, reading: SourceOptions) -> bool:
    """Recognise a pair set, one part of validation records, or a `.bin` under another name."""
    if is_pair_set(path) or is_dataset(path):
        return is_pair_set(path)
    with path.open("rb") as file:
        is_part = path.name.startswith("part-") and is_pair_set(path.parent)
        return is_part or bool(_PICKLE.match(file.read(3)))


def _read_packed(path: Path, reading: SourceOptions) -> Pairs:
    pairs = packed_pairs(read_pair_set(path), path)
    # Only we store paths beside a set, and we pack whole photos only when the user asks for it.
    pairs.images.meant_whole = paths_file(path).is_file()
    return pairs


def _read_list(path: Path, reading: SourceOptions) -> Pairs:
    return listed_pairs(path, local_source(reading.root) if reading.root else None)


NAMED_PAIR_SET = Protocol(
    description="a pair set with its images' paths",
    recognises=lambda path, reading: _is_packed(path, reading) and paths_file(path).is_file(),
    open=lambda name, path, options: _open(name, _read_packed(path, options.reading), options),
    options=PAIR_OPTIONS | {"--plot", "--far", "--detector", "--folds"},
    read_pairs=_read_packed,
)
PAIR_SET = replace(
    NAMED_PAIR_SET,
    description="a pair set",
    recognises=_is_packed,
    options=NAMED_PAIR_SET.options - {"--groups"},
)
PAIR_LIST = Protocol(
    description="a list of pairs",
    # `find_source` refuses a file that can be no list, such as an archive or a model.
    recognises=lambda path, reading: (
        not is_dataset(path) and is_pair_list(find_source(path, reading).path)
    ),
    open=lambda name, path, options: _open(
        name, _read_list(path, options.reading).balanced(options.folds), options
    ),
    options=NAMED_PAIR_SET.options,
    source_options=("max_missing", "root"),
    read_pairs=_read_list,
)
