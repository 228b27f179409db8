"""From the stored embeddings to the findings. An image is listed once, under its plainest fault."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from oneflow_face.prepare.audit import levels
from oneflow_face.prepare.audit.duplicates import Copies
from oneflow_face.prepare.audit.findings import Finding, Found
from oneflow_face.prepare.audit.levels import Level, thinned
from oneflow_face.prepare.audit.people import fits, means, nearest
from oneflow_face.prepare.audit.store import Store

log = logging.getLogger(__name__)

_ALIASES = 4
_ENOUGH_PEOPLE = 50
_USUAL_JUNK = Level(0.15, 0.05)


def exact_copies(store: Store) -> Found:
    """All that can be told without a model."""
    return Copies(store, store.sound, None, None).found(np.zeros(len(store), np.int8))[0]


def examine(
    store: Store, junk: np.ndarray, against: Sequence[Store], chosen: Mapping[str, float]
) -> list[Found]:
    """`junk` are the `junk_scores`, and `chosen` the thresholds that the user gave, by kind."""
    strangers, usual_junk = levels.strangers(store), Level.of(junk, _USUAL_JUNK)
    hardly_a_face = chosen.get("quality", min(usual_junk.above(6), 1))
    poor = junk >= hardly_a_face
    copies = Copies(store, store.sound & ~poor, strangers, chosen.get("duplicate"))
    repeats = copies.within_people()
    counted = store.sound & ~poor & ~repeats

    fit = fits(store, counted)
    matches = Level.of(fit, levels.USUAL_MATCHES)
    if matches.middle < strangers.above(3):
        log.warning(
            f"The model hardly tells these people apart: the usual cosine is {matches.middle:.2f} "
            f"for one person and {strangers.middle:.2f} for two, so much will be missed. If the "
            "faces are not aligned, add --detector; or else use a better model."
        )
    least_fit = 1 - chosen.get("outlier", 1 - _least_fit(strangers, matches))
    # A lone image is kept before a copy that is wrongly filed, and after one that is rightly.
    duplicates, copied = copies.found(np.where(repeats, -2, np.nan_to_num(fit, nan=least_fit)))
    misfit = fit <= least_fit
    suspects = np.setdiff1d(np.flatnonzero(misfit), copied)
    trusted = counted & ~misfit
    centres = means(store, trusted)
    own = store.people[suspects]
    likely = nearest("Placing outliers", store.embeddings[suspects], centres, 1, own)
    elsewhere = np.maximum(likely.scores[:, 0], junk[suspects])
    spared = _spared(own, elsewhere, np.bincount(store.people, trusted))
    centres[own[spared]] = store.embeddings[suspects[spared]]

    near = nearest("Comparing people", centres, centres, _ALIASES, np.arange(len(centres)))
    one_person = max(strangers.towards(matches.middle, 0.55), strangers.above(4))
    if len(centres) >= _ENOUGH_PEOPLE:
        # Look-alikes get closer as people get more. The second nearest is seldom an alias.
        one_person = max(one_person, Level.of(near.scores[:, 1], strangers).above(4.5))
    if one_person >= 1:
        kinds = {"alias", "overlap"} if against else {"alias"}
        for kind in sorted(kinds - chosen.keys()):
            log.warning(
                f"No {kind} can be found: different people score so alike that its threshold is "
                f"{one_person:.2f}, above any cosine. Use a better model, or "
                f"--threshold {kind}=0.9."
            )

    outliers, split = [], set(own[spared].tolist())
    for at in np.flatnonzero(~spared).tolist():
        place, named = suspects[at], likely.scores[at, 0] >= one_person
        # A lower score is enough for an image that looks like nobody, not even its person.
        if not named and junk[place] >= usual_junk.towards(hardly_a_face, 0.4):
            poor[place] = True
            continue
        other = int(store.labels[likely.rows[at, 0]]) if named else None
        note = "" if named or own[at] not in split else "no two of the images agree"
        row = int(store.rows[place])
        outliers.append(Finding(1 - float(fit[place]), store.label(place), row, other, note=note))
    quality = [
        Finding(float(junk[place]), store.label(place), int(store.rows[place]))
        for place in np.flatnonzero(poor).tolist()
    ]
    found = [
        duplicates,
        Found("outlier", outliers, 1 - least_fit, 1 - thinned(fit)),
        _aliases(store, near.scores, near.rows, chosen.get("alias", one_person)),
        Found("quality", quality, hardly_a_face, thinned(junk)),
    ]
    if against:
        found.insert(3, _overlaps(store, centres, against, chosen.get("overlap", one_person)))
    return found


def _least_fit(strangers: Level, matches: Level) -> float:
    """Close to the strangers if the poses are hard, and further up if matches are all alike."""
    low, high = (strangers.towards(matches.middle, share) for share in (0.2, 0.4))
    # The last term keeps a weak model from doubting a fixed share of everyone's images.
    return min(max(matches.above(-6), low), high, matches.above(-2.5))


def _spared(people: np.ndarray, elsewhere: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Where no two of a person's images agree, one stays: the least like anything else."""
    order = np.lexsort((elsewhere, people))
    spared = np.zeros(len(people), bool)
    spared[order[np.unique(people[order], return_index=True)[1]]] = True
    return spared & (trusted[people] == 0)


def _aliases(store: Store, scores: np.ndarray, others: np.ndarray, threshold: float) -> Found:
    """The name with fewer images is to join the one with more."""
    sizes, findings = np.diff(store.starts), {}
    for person, nth in np.argwhere(scores >= threshold).tolist():
        pair = sorted((person, int(others[person, nth])), key=lambda each: (sizes[each], -each))
        small, large = store.labels[pair].tolist()
        findings[small, large] = Finding(float(scores[person, nth]), small, other=large)
    return Found("alias", list(findings.values()), threshold, thinned(scores[:, 0]))


def _overlaps(
    store: Store, centres: np.ndarray, against: Sequence[Store], threshold: float
) -> Found:
    best, findings = np.full(len(centres), -np.inf, np.float32), {}
    for number, other in enumerate(against, start=1):
        near = nearest("Comparing sets", centres, means(other, other.sound), 1)
        scores, labels = near.scores[:, 0], other.labels[near.rows[:, 0]]
        for person in np.flatnonzero((scores >= threshold) & (scores > best)).tolist():
            label, theirs = int(store.labels[person]), int(labels[person])
            findings[person] = Finding(float(scores[person]), label, None, theirs, number)
        best = np.maximum(best, scores)
    return Found("overlap", list(findings.values()), threshold, thinned(best))
