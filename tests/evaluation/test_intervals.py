import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from oneflow_face.evaluation.stats.intervals import ClusteredSample, compare, mean, show
from oneflow_face.evaluation.stats.trials import Trials
from tests.evaluation.simulation import World, simulate


def test_the_variance_is_that_of_leaving_out_each_person():
    random = np.random.default_rng(0)
    people = random.integers(30, size=400) * 1_000_003
    hits = random.random(400) < 0.5 + 0.3 * np.sin(people)
    changes = [hits[people != one].mean() - hits.mean() for one in np.unique(people)]
    assert mean(hits, people).variance == pytest.approx(np.square(changes).sum())


def test_independent_trials_get_wilsons_interval_even_with_no_error():
    for count in (0, 300):
        expected = stats.binomtest(count, 2000).proportion_ci(method="wilson")
        found = mean(np.arange(2000) < count, np.arange(2000)).interval()
        assert found == pytest.approx(tuple(expected), rel=2e-3)


def test_two_people_give_students_quantile_at_one_degree_of_freedom():
    estimate = mean(np.array([True, False]), np.array([0, 1]))
    # With one degree of freedom, Student's distribution is Cauchy's.
    assert estimate.quantile == pytest.approx(np.tan(np.pi * 0.475))


def test_copies_of_each_trial_add_no_certainty():
    hits, people = np.arange(50) < 40, np.arange(50)
    many = mean(hits.repeat(100), people.repeat(100))
    assert many.interval() == pytest.approx(mean(hits, people).interval())


def test_a_couple_of_people_is_counted_once_and_not_for_each_of_them():
    random, (first, second) = np.random.default_rng(0), np.triu_indices(60, 1)
    design = ClusteredSample(first, second)
    variances = [design.mean(random.random(len(first)) < 0.1).variance for _ in range(50)]
    assert np.mean(variances) == pytest.approx(0.1 * 0.9 / len(first), rel=0.25)


def test_the_verdict_knows_which_way_is_better_and_uses_the_pairing():
    people = np.arange(1000)
    more, fewer = mean(people < 520, people), mean(people < 500, people)
    assert fewer.interval()[1] > more.value
    assert compare("rank1", more, fewer)["verdict"] == "better"
    assert compare("rank1", fewer, more)["verdict"] == "worse"
    assert compare("frr", more, fewer)["verdict"] == "worse"
    assert compare("rank1", more, more)["verdict"] == "cannot tell"
    assert compare("rank1", more, more)["interval"] == pytest.approx([-0.004, 0.004], abs=2e-4)
    few = mean(people[:4] < 2, people[:4])
    assert (few.interval(), compare("rank1", few, few)["interval"]) == (None, None)


def test_one_false_accept_decides_nothing():
    random, rows = np.random.default_rng(0), np.arange(2000)
    same, cosines = rows < 1000, random.normal(0.5 * (rows < 1000), 0.1)
    ours, theirs = (
        Trials.listed(scores, same, (rows, rows), None).tar_at(0.001)
        for scores in (cosines, np.where(rows >= 1998, 0.6, cosines))
    )
    assert ours.value > theirs.value + 0.5
    assert ours.interval()[0] == 0
    assert compare("tar", ours, theirs)["verdict"] == "cannot tell"


def test_the_area_counts_ties_as_scikit_learn_does():
    random, rows = np.random.default_rng(0), np.arange(300)
    same = rows % 3 == 0
    cosines = np.round(random.normal(0.3 * same, 0.2), 1)
    trials = Trials.listed(cosines, same, (rows, rows), None)
    assert trials.auc().value == pytest.approx(roc_auc_score(same, cosines))


@pytest.mark.parametrize(
    ("value", "interval", "text"),
    [
        (0.37812, (0.3049, 0.4511), "0.38 (0.30 to 0.46)"),
        (0.99833, (0.99712, 0.99905), "0.9983 (0.9971 to 0.9991)"),
        (0.0001795, (0.000071, 0.00044), "0.00018 (0.00007 to 0.00044)"),
    ],
)
def test_digits_fit_the_interval(value, interval, text):
    assert show(value, interval) == text


@pytest.mark.parametrize(
    "world", [World(30, 5, 0.1, 0.3, fars=(0.01,)), World(200, 5, 0.1, 0.3, 500, (0.01,))]
)
def test_intervals_cover_the_truth_and_equal_models_are_seldom_called_different(world):
    covers, different = np.array(list(simulate(world, 200).values())).T
    # Each figure has only 200 trials, so its own bounds are wider than those of the mean.
    assert 0.92 <= covers.mean() <= 0.98
    assert 0.9 <= covers.min() <= covers.max() <= 0.99
    assert different.mean() <= 0.07
    assert different.max() <= 0.09
