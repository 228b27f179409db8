from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from oneflow_face.data.datasets.pairing import deal_folds, draw_pairs, is_balanced
from oneflow_face.errors import UserError


@given(st.lists(st.integers(0, 5), min_size=8, max_size=30), st.integers(1, 4), st.integers(0, 9))
def test_pairs_are_distinct_truly_flagged_and_balanced_in_every_fold(labels, folds, seed):
    labels = np.array(labels) * 7
    kinds = Counter(a == b for i, a in enumerate(labels) for b in labels[:i])
    most = min(kinds[True], kinds[False])
    assume(most >= folds)
    first, second, same = draw_pairs(labels, None, folds, seed)
    assert len(same) == most // folds * folds * 2
    assert np.array_equal(same, labels[first] == labels[second])
    assert (first != second).all()
    assert len({frozenset(pair) for pair in zip(first, second, strict=True)}) == len(same)
    assert (same.reshape(folds, -1).mean(axis=1) == 0.5).all()


def test_the_seed_decides_the_pairs():
    labels = np.arange(2000) // 10
    pairs = np.array(draw_pairs(labels, None, 10, 1))
    assert pairs.shape == (3, 6000)
    assert np.array_equal(pairs, draw_pairs(labels, None, 10, 1))
    assert not np.array_equal(pairs, draw_pairs(labels, None, 10, 2))


def test_a_person_with_many_images_does_not_take_over_the_matches():
    labels = np.repeat(np.arange(11), [500] + [5] * 10)
    first, _, same = draw_pairs(labels, 220, 10, 0)
    assert np.bincount(labels[first[same]]).tolist() == [10] * 11


@pytest.mark.parametrize(
    ("labels", "count", "reason"),
    [
        ([], None, "0 matching"),
        ([0] * 20, None, "0 non-matching"),
        (range(20), None, "0 matching"),
        ([0, 1] * 6, 30, "multiple of 20"),
        ([0, 1] * 6, 80, "at most 60"),
    ],
)
def test_impossible_requests_say_what_is_possible(labels, count, reason):
    with pytest.raises(UserError, match=reason):
        draw_pairs(np.array(labels, int), count, 10, 0)


@given(st.integers(10, 60), st.integers(10, 60))
def test_dealing_balances_a_list_with_all_matches_first(matches, others):
    same = np.arange(matches + others) < matches
    order = deal_folds(same, 10, 0)
    assert sorted(order) == list(range(len(same)))
    assert not is_balanced(same, 10)
    assert is_balanced(same[order], 10)
