import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from oneflow_face.evaluation.stats import rates


def made_up(count, seed, decimals=8):
    random = np.random.default_rng(seed)
    same = np.arange(count) % 2 == 0
    return random.normal(0.4 * same, 0.2).clip(-1, 1).round(decimals), same


def test_accuracy_equals_that_of_insightfaces_evaluator(shared_data):
    expected = json.loads((shared_data / "expected" / "ten_fold.json").read_text())
    embeddings = np.array(expected["embeddings"])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    cosines = (embeddings[0::2] * embeddings[1::2]).sum(axis=1)
    accuracies = rates.fold_accuracies(cosines, np.array(expected["issame"]), 10)
    assert accuracies.tolist() == expected["fold_accuracy"]
    assert accuracies.std() == pytest.approx(expected["std"], abs=1e-12)


@given(st.integers(10, 60), st.integers(0, 99), st.sampled_from([0, 1, 8]))
def test_accuracy_equals_a_plain_search_even_with_many_ties(count, seed, decimals):
    cosines, same = made_up(count, seed, decimals)
    right = ((2 - 2 * cosines) < np.arange(0, 4, 0.01)[:, None]) == same
    expected = [
        right[right[:, train].sum(axis=1).argmax(), test].mean()
        for train, test in KFold(10).split(same)
    ]
    assert rates.fold_accuracies(cosines, same, 10).tolist() == expected


def test_one_fold_is_tested_on_itself():
    cosines, same = np.array([0.9, 0.2, 0.5, 0.1]), np.array([True, True, False, False])
    assert rates.fold_accuracies(cosines, same, 1).tolist() == [0.75]


def test_the_threshold_is_the_cosine_midway_between_the_two_kinds():
    cosines, same = np.array([0.9, 0.6, 0.2, -0.3]), np.array([True, True, False, False])
    assert rates.best_threshold(cosines, same) == pytest.approx(0.4, abs=0.005)


@pytest.mark.parametrize(("far", "threshold", "tar"), [(0.1, 0.256, 0.764), (0.01, 0.465, 0.372)])
def test_an_operating_point_is_where_two_normal_distributions_put_it(far, threshold, tar):
    point = rates.fold_operating_point(*made_up(40_000, 0), 10, far)
    assert point.far == pytest.approx(far, rel=0.05)
    assert point.threshold == pytest.approx(threshold, abs=0.01)
    assert point.tar == pytest.approx(tar, abs=0.02)


def test_folds_of_one_kind_give_no_operating_point():
    assert rates.fold_operating_point(np.zeros(40), np.arange(40) < 20, 10, 0.1) is None


def test_the_area_equals_scikit_learns():
    cosines, same = made_up(300, 0, decimals=1)
    far, tar, _ = rates.roc_points(cosines, same)
    assert rates.area_under(far, tar) == pytest.approx(roc_auc_score(same, cosines))


def test_steady_thresholds_are_near_the_best_and_hardly_move_with_a_little_noise():
    random, same = np.random.default_rng(0), np.arange(1000) % 2 == 0
    accuracies, changes = [], []
    for _ in range(40):
        cosines = random.normal(0.3 * same, 0.15)
        own, noisy = (
            rates.steady_fold_hits(each, same, 10).mean()
            for each in (cosines, cosines + random.normal(0, 0.003, 1000))
        )
        accuracies.append(own)
        changes.append(noisy - own)
    assert np.mean(accuracies) == pytest.approx(0.8413, abs=0.005)  # One deviation to each side.
    assert np.abs(changes).max() < 0.007
