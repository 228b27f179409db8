"""Dividing images into training, validation and test, from a seed."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.catalogue import Catalogue

Shares = tuple[float, float, float]


def checked_shares(split: str | Sequence[float]) -> Shares:
    """Training, validation and test shares from two or three numbers that add up to 1 or 100."""
    try:
        shares = [float(share) for share in (split.split(",") if isinstance(split, str) else split)]
    except ValueError:
        shares = []
    total = sum(shares)
    adds_up = any(math.isclose(total, whole, rel_tol=1e-3) for whole in (1, 100))
    if not (len(shares) in (2, 3) and adds_up and shares[0] > 0 and min(shares) >= 0):
        raise UserError(
            f"--split {split} is not shares for training, validation and test. "
            "Give two or three numbers that add up to 1, such as 0.9,0.05,0.05."
        )
    train, val, test = [share / total for share in (*shares, 0)][:3]
    return train, val, test


def split_people(people: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    """For each image 0, 1 or 2, the same for all of a person's. Pairs need two people a set."""
    present = np.flatnonzero(np.bincount(people))
    val, test = (max(2, round(share * len(present))) if share else 0 for share in shares[1:])
    if len(present) - val - test < 2:
        raise UserError(
            f"Holding out {val + test} of {len(present)} people leaves fewer than two to train "
            "on. Hold out a smaller share, or use --split-by image."
        )
    drawn = np.random.default_rng([seed, 1]).permutation(present)
    splits = np.zeros(present[-1] + 1, np.int8)
    splits[drawn[:val]], splits[drawn[val : val + test]] = 1, 2
    return splits[people]


def split_images(catalogue: Catalogue, rows: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    """For each row 0, 1 or 2. Everyone gives about the same share, and keeps a training image."""
    originals = _first_copies(catalogue, rows)
    distinct = np.flatnonzero(originals == np.arange(len(rows)))
    splits = np.zeros(len(rows), np.int8)
    splits[distinct] = _split_evenly(catalogue.people[rows[distinct]], shares, seed)
    return splits[originals]


def _split_evenly(people: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    random = np.random.default_rng([seed, 1])
    order = random.permutation(len(people))
    order = order[np.argsort(people[order], kind="stable")]
    counts, owner = np.bincount(people), people[order]
    turn = np.arange(len(order)) - (np.cumsum(counts) - counts)[owner]
    val, test = (max(1, round(share * len(people))) if share else 0 for share in shares[1:])
    if val + test > (spare := np.count_nonzero(turn)):
        raise UserError(
            f"The split holds out {val + test} images, but only {spare} can be spared if everyone "
            "keeps one for training. Hold out a smaller share, or set --min-images."
        )
    # A person's images are spread evenly over (0, 1), and the highest overall are held out.
    height = np.where(turn > 0, (turn + random.random(len(counts))[owner]) / counts[owner], -1)
    held = np.sort(np.argsort(-height, kind="stable")[: val + test])
    to_test = np.diff(np.arange(len(held) + 1) * test // max(len(held), 1))
    splits = np.zeros(len(people), np.int8)
    splits[order[held]] = 1 + to_test
    return splits


def _first_copies(catalogue: Catalogue, rows: np.ndarray) -> np.ndarray:
    """For each position, the first one with the same person and the very same bytes."""
    keys = catalogue.people[rows].astype(np.int64) << 32 | catalogue.lengths[rows]
    order = np.argsort(keys, kind="stable")
    equal = np.diff(keys[order]) == 0
    originals = np.arange(len(rows))
    seen: dict[bytes, int] = {}
    key = None
    for position in order[np.append(equal, False) | np.append(False, equal)]:
        if keys[position] != key:
            key, seen = keys[position], {}
        digest = hashlib.sha256(catalogue.read(rows[[position]])[0]).digest()
        originals[position] = seen.setdefault(digest, position)
    return originals
