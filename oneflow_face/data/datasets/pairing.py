"""Verification pairs, drawn from labelled images and dealt into balanced folds."""

import numpy as np

from oneflow_face.errors import UserError

DEFAULT_PAIRS = 6000


def draw_pairs(
    labels: np.ndarray, count: int | None, folds: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw distinct pairs as (first, second, same), where the first two index `labels`.

    Half of each fold are matches, spread evenly over the people. With `count` None there are as
    many pairs as the images give, up to `DEFAULT_PAIRS`.
    """
    order = np.argsort(labels, kind="stable")
    sizes = np.unique(labels, return_counts=True)[1].astype(np.int64)
    # In sorted order, image i matches those in (i, end[i]) and differs from those after them.
    position, end = np.arange(len(order)), np.repeat(np.cumsum(sizes), sizes)
    matches, others = end - position - 1, len(order) - end
    each = _pairs_of_each_kind(count, folds, int(matches.sum()), int(others.sum()))

    random = np.random.default_rng(seed)
    matching = _numbered(
        _draw_evenly(sizes * (sizes - 1) // 2, each, random), matches, position + 1
    )
    differing = _numbered(random.choice(others.sum(), each, replace=False), others, end)
    first, second = order[np.concatenate([matching, differing], axis=1)]
    same = np.arange(2 * each) < each
    dealt = deal_folds(same, folds, seed)
    return first[dealt], second[dealt], same[dealt]


def deal_folds(same: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Return an order of the pairs in which every fold has its share of matches."""
    shuffled = np.random.default_rng(seed).permutation(len(same))
    matches_first = shuffled[np.argsort(~same[shuffled], kind="stable")]
    return np.concatenate([matches_first[fold::folds] for fold in range(folds)])


def is_balanced(same: np.ndarray, folds: int, slack: float = 0) -> bool:
    """Tell whether each fold has its share of matches, up to rounding or a share `slack`."""
    return all(
        abs(fold.sum() - same.mean() * len(fold)) < max(1, slack * len(fold))
        for fold in np.array_split(same, folds)
    )


def check_kinds(same: np.ndarray, folds: int, where: str) -> None:
    """Refuse pairs that are too few for the folds, or all of one kind."""
    if len(same) < folds:
        raise UserError(
            f"{where} has {len(same)} pairs, too few for {folds} folds. Add pairs, or use fewer "
            "folds (`nrof_folds` in a config, `--folds` in a command)."
        )
    if same.all() or not same.any():
        missing = "non-matching" if same.all() else "matching"
        raise UserError(f"{where} has no {missing} pairs, so no threshold can be found. Add some.")


def _pairs_of_each_kind(count: int | None, folds: int, matching: int, differing: int) -> int:
    most = min(matching, differing) // folds * folds
    found = f"the images give {matching:,} matching and {differing:,} non-matching pairs"
    if most == 0:
        raise UserError(
            f"{found}, but {folds} folds need {folds} of each. Use more people, or more images "
            "of each person."
        )
    if count is None:
        return min(most, max(DEFAULT_PAIRS // (2 * folds), 1) * folds)
    if count <= 0 or count % (2 * folds):
        raise UserError(
            f"{count} pairs cannot fill {folds} balanced folds. Ask for a multiple of {2 * folds}."
        )
    if count > 2 * most:
        raise UserError(f"{found}. Ask for at most {2 * most} pairs, not {count}.")
    return count // 2


def _draw_evenly(available: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw distinct pair numbers, equally many for each person as far as `available` allows."""
    quota = np.zeros_like(available)
    while (missing := count - quota.sum()) > 0:
        quota[random.permutation(np.flatnonzero(quota < available))[:missing]] += 1
    starts = np.cumsum(available) - available
    return np.concatenate(
        [
            starts[person] + random.choice(available[person], quota[person], replace=False)
            for person in np.flatnonzero(quota)
        ]
    )


def _numbered(numbers: np.ndarray, partners: np.ndarray, first_partner: np.ndarray) -> np.ndarray:
    """Turn pair numbers into pairs (2, n). The numbers count through each image's partners."""
    ends = np.cumsum(partners)
    first = np.searchsorted(ends, numbers, side="right")
    return np.stack([first, first_partner[first] + numbers - (ends - partners)[first]])
