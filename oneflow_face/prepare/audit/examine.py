"""From the stored embeddings to the findings. An image is listed once, under its plainest fault.

A finding starts with an action only where the scores show what is right. The others are for review.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.search import Nearest
from oneflow_face.inference.tile_device import HOST, TileDevice
from oneflow_face.prepare.audit import levels
from oneflow_face.prepare.audit.duplicates import Copies
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.levels import Level, thinned
from oneflow_face.prepare.audit.people import fits, means, nearest, undecided
from oneflow_face.prepare.audit.store import Store

log = logging.getLogger(__name__)

TOO_FEW = "too few people to judge"
TOO_ALIKE = "the model hardly tells these people apart"

_ALIASES = 4
_ENOUGH_PEOPLE = 50
_USUAL_JUNK = Level(0.15, 0.05)


class _Threshold(NamedTuple):
    score: float
    doubt: str
    """Why the data cannot place it, if it cannot. One that the user chose is never doubted."""


def exact_copies(store: Store) -> Found:
    """All that can be told without a model."""
    nothing_to_fit = np.full(len(store), np.nan, np.float32)
    return Copies(store, store.sound, None, None).found(nothing_to_fit, 0)[0]


def examine(
    store: Store,
    junk: np.ndarray,
    *,
    against: Sequence[Store] = (),
    chosen: Mapping[str, float] = {},
    merge_aliases: bool = False,
    device: TileDevice = HOST,
) -> list[Found]:
    """`junk` are the `junk_scores`, and `chosen` the thresholds that the user gave, by kind."""
    measured = levels.strangers(store)
    strangers = measured or next(filter(None, map(levels.strangers, against)), None)
    has_strangers, strangers = bool(strangers), strangers or levels.USUAL_STRANGERS
    usual_junk = Level.of(junk, _USUAL_JUNK)
    # The second term holds where the images are so alike that their scores hardly spread.
    hardly_a_face = min(max(usual_junk.above(6), usual_junk.towards(1, 0.25)), 1)
    poor = junk >= chosen.get("quality", hardly_a_face)
    copies = Copies(store, store.sound & ~poor, strangers, chosen.get("duplicate"))
    counted = store.sound & ~poor & ~copies.within_people()
    fit = fits(store, counted)
    matches = Level.of(fit, levels.USUAL_MATCHES)
    weak = has_strangers and _is_weak(strangers, matches)

    def threshold(kind: str, placed: float, doubt: str) -> _Threshold:
        return _Threshold(chosen[kind], "") if kind in chosen else _Threshold(placed, doubt)

    doubt = TOO_FEW if not measured else TOO_ALIKE if weak else ""
    quality = threshold("quality", hardly_a_face, doubt)
    outlier = threshold("outlier", 1 - _least_fit(strangers, matches), doubt)
    least_fit = 1 - outlier.score
    duplicates, copied = copies.found(
        np.full_like(fit, np.nan) if outlier.doubt else fit, least_fit
    )
    misfit, trusted = _sort_out(store, counted, fit <= least_fit, copied)
    split = np.isin(store.people, undecided(store, trusted, misfit, least_fit))
    misfit, trusted = misfit | (trusted & split), trusted & ~split

    centres, suspects = means(store, trusted), np.flatnonzero(misfit)
    own, everyone = store.people[suspects], np.arange(len(centres))
    likely = nearest(
        "Placing outliers", store.embeddings[suspects], centres, own=own, device=device
    )
    near = nearest("Comparing people", centres, centres, k=_ALIASES, own=everyone, device=device)
    one_person = _one_person(strangers, matches, near)

    outliers = []
    for at, place in enumerate(suspects.tolist()):
        named = likely.scores[at, 0] >= one_person
        # A lower score is enough for an image that looks like nobody, not even its person.
        if not (named or split[place]) and junk[place] >= usual_junk.towards(quality.score, 0.4):
            poor[place] = True
            continue
        outliers.append(
            Finding(
                score=1 - float(fit[place]),
                person=store.label(place),
                row=int(store.rows[place]),
                other=int(store.labels[likely.rows[at, 0]]) if named else None,
                note="the images disagree, and any may be right" if split[place] else outlier.doubt,
                for_review=bool(split[place] or outlier.doubt),
            )
        )
    doubt = TOO_FEW if not has_strangers else TOO_ALIKE if weak or one_person >= 1 else ""
    found = [
        duplicates,
        Found("outlier", outliers, outlier.score, 1 - thinned(fit), outlier.doubt),
        _aliases(store, near, threshold("alias", one_person, doubt), merge=merge_aliases),
        _hardly_faces(store, junk, poor, quality),
    ]
    if against:
        overlap = threshold("overlap", one_person, doubt)
        unsure = np.flatnonzero(misfit & split)
        found.insert(3, _overlaps(store, centres, unsure, against, overlap, device))
    return found


def _is_weak(strangers: Level, matches: Level) -> bool:
    if weak := matches.middle < strangers.above(3):
        log.warning(
            f"The model hardly tells these people apart: the usual cosine is {matches.middle:.2f} "
            f"for one person and {strangers.middle:.2f} for two, so what it finds is left for "
            "review. If the faces are not aligned, add --detector; or else use a better model."
        )
    return weak


def _least_fit(strangers: Level, matches: Level) -> float:
    """Close to the strangers if the poses are hard, and further up if matches are all alike."""
    low, high = (strangers.towards(matches.middle, share) for share in (0.2, 0.4))
    # The last term keeps a weak model from doubting a fixed share of everyone's images.
    return min(max(matches.above(-6), low), high, matches.above(-2.5))


def _sort_out(
    store: Store, counted: np.ndarray, misfit: np.ndarray, copied: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Mask the images that do not fit, and those that stand for their person."""
    left = counted.copy()
    left[copied] = False
    # An image that disagreed only with a copy of someone else's picture is now alone.
    alone = left & (np.bincount(store.people, left) == 1)[store.people]
    return left & misfit & ~alone, (counted & ~misfit) | alone


def _one_person(strangers: Level, matches: Level, near: Nearest) -> float:
    """The mean cosine from which two sets of images show one person."""
    least = max(strangers.towards(matches.middle, 0.55), strangers.above(4))
    if len(near.scores) < _ENOUGH_PEOPLE:
        return least
    # Look-alikes get closer as people get more. The second nearest is seldom an alias.
    return max(least, Level.of(near.scores[:, 1], strangers).above(4.5))


def _hardly_faces(store: Store, junk: np.ndarray, poor: np.ndarray, threshold: _Threshold) -> Found:
    findings = []
    for place in np.flatnonzero(poor).tolist():
        # A picture of one colour scores 1, and is no face whatever the model makes of it.
        doubt = threshold.doubt if junk[place] < 1 else ""
        score, row = float(junk[place]), int(store.rows[place])
        findings.append(Finding(score, store.label(place), row, note=doubt, for_review=bool(doubt)))
    return Found("quality", findings, threshold.score, thinned(junk), threshold.doubt)


def _aliases(store: Store, near: Nearest, threshold: _Threshold, *, merge: bool) -> Found:
    """The name with fewer images is to join the one with more. Look-alikes score as high."""
    sizes, findings = np.diff(store.starts), {}
    for_review = bool(threshold.doubt) or not merge
    for person, nth in np.argwhere(near.scores >= threshold.score).tolist():
        pair = sorted((person, int(near.rows[person, nth])), key=lambda each: (sizes[each], -each))
        small, large = store.labels[pair].tolist()
        score = float(near.scores[person, nth])
        findings[small, large] = Finding(
            score, small, other=large, note=threshold.doubt, for_review=for_review
        )
    sample = thinned(near.scores[:, 0])
    return Found("alias", list(findings.values()), threshold.score, sample, threshold.doubt)


def _overlaps(
    store: Store,
    centres: np.ndarray,
    unsure: np.ndarray,
    against: Sequence[Store],
    threshold: _Threshold,
    device: TileDevice,
) -> Found:
    """A person whose images disagree has no centre, so the places `unsure` are compared singly."""
    if threshold.doubt:
        raise UserError(
            f"--against cannot say who is in both sets ({threshold.doubt}), so test people could "
            "stay in. Use more people, aligned faces or a better model, or set the lowest cosine "
            "yourself, as in --threshold overlap=0.4."
        )
    best, findings = np.full(len(centres), -np.inf, np.float32), {}
    searches = (centres, np.arange(len(centres))), (store.embeddings[unsure], store.people[unsure])
    for number, other in enumerate(against, start=1):
        theirs = means(other, other.sound)
        for queries, people in searches:
            near = nearest("Comparing sets", queries, theirs, device=device)
            scores, labels = near.scores[:, 0], other.labels[near.rows[:, 0]]
            np.maximum.at(best, people, scores)
            for at in np.flatnonzero((scores >= threshold.score) & (scores == best[people])):
                label = int(store.labels[people[at]])
                findings[label] = Finding(
                    float(scores[at]), label, other=int(labels[at]), other_set=number
                )
    return Found("overlap", list(findings.values()), threshold.score, thinned(best))
