"""Hold out people or images for validation and test, so that no picture lies in two splits."""

import hashlib
import logging

import numpy as np

from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.merge import MergedSources
from oneflow_face.prepare.convert.options import Shares
from oneflow_face.system.console import progress

log = logging.getLogger(__name__)


def split_rows(
    merged: MergedSources, rows: np.ndarray, shares: Shares, *, by: str, seed: int
) -> tuple[dict[str, np.ndarray], list[Skipped]]:
    """Return the rows of each split, and the held-out images that are left out as copies."""
    digests, by_identity = _digests(merged, rows), by == "identity"
    if by_identity:
        chosen = _split_people(merged, rows, digests, shares, seed)
    else:
        chosen = _split_images(merged.people[rows], digests, shares, seed)
    # Held-out people become pairs, where even a copy within one split would be a fault.
    originals = _originals(digests, chosen)
    kept = originals == np.arange(len(rows)) if by_identity else chosen[originals] == chosen
    kept |= chosen == 0
    splits = {name: rows[kept & (chosen == at)] for at, name in enumerate(SPLITS) if shares[at]}
    if empty := next((name for name, held in splits.items() if not len(held)), None):
        raise UserError(
            f"Every image held out for {empty} is a copy of one in another split. "
            "Remove the copies from the source."
        )
    return splits, _report_copies(merged, rows[~kept], rows[originals[~kept]])


def _split_people(
    merged: MergedSources, rows: np.ndarray, digests: np.ndarray, shares: Shares, seed: int
) -> np.ndarray:
    """Assign each image to split 0, 1 or 2, with all images of one name in the same split.

    A held-out split gets at least two people, as its pairs need them.
    """
    people = merged.namesakes[merged.people[rows]]
    present = np.flatnonzero(np.bincount(people))
    val, test = (max(2, round(share * len(present))) if share else 0 for share in shares[1:])
    if len(present) - val - test < 2:
        raise UserError(
            f"Holding out {val + test} of {len(present)} people leaves fewer than two to train "
            "on. Hold out a smaller share, or use --split-by image."
        )
    drawn = np.random.default_rng([seed, 1]).permutation(present)
    # Two labels with a picture in common may be one person, so they are the last to be held out.
    entangled = np.isin(drawn, people[_is_shared(digests, people)])
    drawn = drawn[np.argsort(entangled, kind="stable")]
    splits = np.zeros(present[-1] + 1, np.int8)
    splits[drawn[:val]], splits[drawn[val : val + test]] = 1, 2
    crossing = _is_shared(digests, splits[people])
    if (aliased := (2 * np.bincount(people, crossing) > np.bincount(people))[people]).any():
        raise UserError(
            "One person would lie on both sides of the split, under two labels: most of their "
            f"images, such as {merged.locate(rows[np.argmax(aliased & crossing)])}, are also filed "
            "under someone else. Find such labels with `oneflow-face audit`, and merge them with "
            "--fixes."
        )
    return splits[people]


def _is_shared(digests: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Mask the images of which another owner has a copy."""
    return np.isin(digests, digests[owners[_originals(digests, owners)] != owners])


def _split_images(people: np.ndarray, digests: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    """Assign each image to split 0, 1 or 2, with a person's copies of a picture in the same split.

    Every person gives up about the same share, and keeps at least one image for training.
    """
    # With the person mixed in, only one person's copies count as the same image.
    originals = _originals(digests ^ people.astype(np.uint64), people)
    distinct = np.flatnonzero(originals == np.arange(len(people)))
    splits = np.zeros(len(people), np.int8)
    splits[distinct] = _split_evenly(people[distinct], shares, seed)
    return splits[originals]


def _split_evenly(people: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    random = np.random.default_rng([seed, 1])
    order = random.permutation(len(people))
    order = order[np.argsort(people[order], kind="stable")]
    counts, owner = np.bincount(people), people[order]
    nth = np.arange(len(order)) - (np.cumsum(counts) - counts)[owner]
    val, test = (max(1, round(share * len(people))) if share else 0 for share in shares[1:])
    if val + test > (spare := np.count_nonzero(nth)):
        raise UserError(
            f"The split holds out {val + test} images, but only {spare} can be spared if everyone "
            "keeps one for training. Hold out a smaller share, or set --min-images."
        )
    # A person's images are spread evenly over (0, 1), and the highest overall are held out.
    place = np.where(nth > 0, (nth + random.random(len(counts))[owner]) / counts[owner], -1)
    held = np.sort(np.argsort(-place, kind="stable")[: val + test])
    to_test = np.diff(np.arange(len(held) + 1) * test // max(len(held), 1))
    splits = np.zeros(len(people), np.int8)
    splits[order[held]] = 1 + to_test
    return splits


def _digests(merged: MergedSources, rows: np.ndarray) -> np.ndarray:
    """Hash each image to 64 bits. A chance collision would cost one held-out image."""
    digests = bytearray()
    with progress("Looking for copies", len(rows)) as advance:
        for chunk in merged.chunks(rows):
            images = merged.read(rows[chunk])
            digests += b"".join(hashlib.sha256(image).digest()[:8] for image in images)
            advance(len(images))
    return np.frombuffer(digests, "<u8")


def _originals(digests: np.ndarray, precedence: np.ndarray) -> np.ndarray:
    """Return the index of each image's original: the first copy with the lowest `precedence`."""
    order = np.argsort(precedence, kind="stable")
    distinct, firsts = np.unique(digests[order], return_index=True)
    return order[firsts][np.searchsorted(distinct, digests)]


def _report_copies(merged: MergedSources, rows: np.ndarray, originals: np.ndarray) -> list[Skipped]:
    if len(rows):
        log.warning(
            f"{len(rows):,} held-out images are byte-identical copies of others, and are left out."
        )
    if strays := np.count_nonzero(merged.people[rows] != merged.people[originals]):
        log.warning(
            f"{strays:,} of those copies are filed under another person than the original. "
            "`oneflow-face audit` lists such images."
        )
    return [
        Skipped(merged.locate(row), f"held out, but a copy of {merged.locate(original)}")
        for row, original in zip(rows.tolist(), originals.tolist(), strict=True)
    ]
