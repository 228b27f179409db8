"""Turn the stored embeddings into findings. An image is listed once, under its plainest fault.

A finding starts with an action only where the scores show what is right. The others are left for
review.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.search import Nearest
from oneflow_face.inference.tile_device import HOST, TileDevice
from oneflow_face.prepare.audit.duplicates import Copies
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.people import fits, means, nearest, undecided
from oneflow_face.prepare.audit.robust_stats import (
    USUAL_GENUINE,
    USUAL_IMPOSTORS,
    RobustStats,
    impostor_stats,
    subsample,
)
from oneflow_face.prepare.audit.store import Store

log = logging.getLogger(__name__)

TOO_FEW = "too few people to judge"
TOO_ALIKE = "the model hardly tells these people apart"

_ALIASES = 4
_ENOUGH_PEOPLE = 50
_USUAL_JUNK = RobustStats(0.15, 0.05)


class _Threshold(NamedTuple):
    score: float
    doubt: str
    """Why the data cannot place this threshold. Empty if it can, or if the user chose the score."""


def exact_copies(store: Store) -> Found:
    """Find the images with equal pixels, which needs no model."""
    no_fits = np.full(len(store), np.nan, np.float32)
    return Copies(store, store.usable, impostors=None, threshold=None).found(no_fits, 0)[0]


def examine(
    store: Store,
    junk: np.ndarray,
    *,
    against: Sequence[Store] = (),
    chosen: Mapping[str, float] = {},
    merge_aliases: bool = False,
    device: TileDevice = HOST,
) -> list[Found]:
    """Return the findings of each kind.

    `junk` holds each place's score from `junk_scores`. `chosen` holds the thresholds that the user
    gave, by kind.
    """
    measured = impostor_stats(store)
    impostors = measured or next(filter(None, map(impostor_stats, against)), None)
    has_impostors, impostors = bool(impostors), impostors or USUAL_IMPOSTORS
    usual_junk = RobustStats.estimate(junk, _USUAL_JUNK)
    # The second term holds where the images are so alike that their scores hardly spread.
    junk_threshold = min(max(usual_junk.above(6), usual_junk.towards(1, share=0.25)), 1)
    poor = junk >= chosen.get("quality", junk_threshold)
    copies = Copies(store, store.usable & ~poor, impostors, chosen.get("duplicate"))
    counted = store.usable & ~poor & ~copies.within_people()
    fit = fits(store, counted)
    genuine = RobustStats.estimate(fit, USUAL_GENUINE)
    weak = has_impostors and _is_weak(impostors, genuine)

    def threshold(kind: str, placed: float, doubt: str) -> _Threshold:
        return _Threshold(chosen[kind], "") if kind in chosen else _Threshold(placed, doubt)

    doubt = TOO_FEW if not measured else TOO_ALIKE if weak else ""
    quality = threshold("quality", junk_threshold, doubt)
    outlier = threshold("outlier", 1 - _least_fit(impostors, genuine), doubt)
    least_fit = 1 - outlier.score
    duplicates, copied = copies.found(
        np.full_like(fit, np.nan) if outlier.doubt else fit, least_fit
    )
    misfit, trusted = _misfit_and_trusted(store, counted, fit <= least_fit, copied)
    disputed = np.isin(store.people, undecided(store, trusted, misfit, least_fit))
    misfit, trusted = misfit | (trusted & disputed), trusted & ~disputed

    person_means, suspects = means(store, trusted), np.flatnonzero(misfit)
    own, everyone = store.people[suspects], np.arange(len(person_means))
    likely = nearest(
        "Placing outliers", store.embeddings[suspects], person_means, own=own, device=device
    )
    near = nearest(
        "Comparing people", person_means, person_means, k=_ALIASES, own=everyone, device=device
    )
    same_person = _same_person_threshold(impostors, genuine, near)

    outliers = []
    for at, place in enumerate(suspects.tolist()):
        named = likely.scores[at, 0] >= same_person
        # An image that resembles nobody is listed under quality at a lower junk score.
        if not (named or disputed[place]) and junk[place] >= usual_junk.towards(quality.score, 0.4):
            poor[place] = True
            continue
        outliers.append(
            Finding(
                score=1 - float(fit[place]),
                person=store.label(place),
                row=int(store.rows[place]),
                other=int(store.labels[likely.rows[at, 0]]) if named else None,
                note="the images disagree, and any may be right"
                if disputed[place]
                else outlier.doubt,
                for_review=bool(disputed[place] or outlier.doubt),
            )
        )
    doubt = TOO_FEW if not has_impostors else TOO_ALIKE if weak or same_person >= 1 else ""
    found = [
        duplicates,
        Found("outlier", outliers, outlier.score, 1 - subsample(fit), outlier.doubt),
        _aliases(store, near, threshold("alias", same_person, doubt), merge=merge_aliases),
        _non_faces(store, junk, poor, quality),
    ]
    if against:
        overlap = threshold("overlap", same_person, doubt)
        unsure = np.flatnonzero(misfit & disputed)
        found.insert(3, _overlaps(store, person_means, unsure, against, overlap, device))
    return found


def _is_weak(impostors: RobustStats, genuine: RobustStats) -> bool:
    if weak := genuine.median < impostors.above(3):
        log.warning(
            f"The model hardly tells these people apart: the usual cosine is {genuine.median:.2f} "
            f"for one person and {impostors.median:.2f} for two, so what it finds is left for "
            "review. If the faces are not aligned, add --detector; or else use a better model."
        )
    return weak


def _least_fit(impostors: RobustStats, genuine: RobustStats) -> float:
    """Return the fit at or below which an image is an outlier.

    It lies near the impostor scores if genuine scores spread widely, as with hard poses, and higher
    if they hardly spread.
    """
    low, high = (impostors.towards(genuine.median, share) for share in (0.2, 0.4))
    # The last term keeps a weak model from doubting a fixed share of everyone's images.
    return min(max(genuine.above(-6), low), high, genuine.above(-2.5))


def _misfit_and_trusted(
    store: Store, counted: np.ndarray, misfit: np.ndarray, copied: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the images that do not fit, and those that make up a person's mean."""
    left = counted.copy()
    left[copied] = False
    # An image that disagreed only with a copy of someone else's picture is now alone.
    alone = left & (np.bincount(store.people, left) == 1)[store.people]
    return left & misfit & ~alone, (counted & ~misfit) | alone


def _same_person_threshold(impostors: RobustStats, genuine: RobustStats, near: Nearest) -> float:
    """Return the lowest mean cosine at which two sets of images count as one person."""
    least = max(impostors.towards(genuine.median, 0.55), impostors.above(4))
    if len(near.scores) < _ENOUGH_PEOPLE:
        return least
    # Look-alikes score higher in a larger set. Second-nearest people, seldom aliases, measure that.
    return max(least, RobustStats.estimate(near.scores[:, 1], impostors).above(4.5))


def _non_faces(store: Store, junk: np.ndarray, poor: np.ndarray, threshold: _Threshold) -> Found:
    findings = []
    for place in np.flatnonzero(poor).tolist():
        # A picture of one colour scores 1, and is no face whatever the model makes of it.
        doubt = threshold.doubt if junk[place] < 1 else ""
        score, row = float(junk[place]), int(store.rows[place])
        findings.append(Finding(score, store.label(place), row, note=doubt, for_review=bool(doubt)))
    return Found("quality", findings, threshold.score, subsample(junk), threshold.doubt)


def _aliases(store: Store, near: Nearest, threshold: _Threshold, *, merge: bool) -> Found:
    """List the pairs of names that may be one person. The name with fewer images joins the other.

    Look-alikes score as high as aliases, so a finding gets an action only with `merge`.
    """
    sizes, findings = np.diff(store.starts), {}
    for_review = bool(threshold.doubt) or not merge
    for person, nth in np.argwhere(near.scores >= threshold.score).tolist():
        pair = sorted((person, int(near.rows[person, nth])), key=lambda each: (sizes[each], -each))
        small, large = store.labels[pair].tolist()
        score = float(near.scores[person, nth])
        findings[small, large] = Finding(
            score, small, other=large, note=threshold.doubt, for_review=for_review
        )
    sample = subsample(near.scores[:, 0])
    return Found("alias", list(findings.values()), threshold.score, sample, threshold.doubt)


def _overlaps(
    store: Store,
    person_means: np.ndarray,
    unsure: np.ndarray,
    against: Sequence[Store],
    threshold: _Threshold,
    device: TileDevice,
) -> Found:
    """List the people who are also in a set of `against`.

    A person whose images disagree has no useful mean, so the places `unsure` are compared one by
    one.
    """
    if threshold.doubt:
        raise UserError(
            f"--against cannot say who is in both sets ({threshold.doubt}), so test people could "
            "stay in. Use more people, aligned faces or a better model, or set the lowest cosine "
            "yourself, as in --threshold overlap=0.4."
        )
    best, findings = np.full(len(person_means), -np.inf, np.float32), {}
    searches = (
        (person_means, np.arange(len(person_means))),
        (store.embeddings[unsure], store.people[unsure]),
    )
    for number, other in enumerate(against, start=1):
        theirs = means(other, other.usable)
        for queries, people in searches:
            near = nearest("Comparing sets", queries, theirs, device=device)
            scores, labels = near.scores[:, 0], other.labels[near.rows[:, 0]]
            np.maximum.at(best, people, scores)
            for at in np.flatnonzero((scores >= threshold.score) & (scores == best[people])):
                label = int(store.labels[people[at]])
                findings[label] = Finding(
                    float(scores[at]), label, other=int(labels[at]), other_set=number
                )
    return Found("overlap", list(findings.values()), threshold.score, subsample(best))
