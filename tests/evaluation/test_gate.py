import numpy as np
import pytest
from scipy import stats

from oneflow_face.evaluation.gate import judge
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import mean
from oneflow_face.evaluation.stats.trials import Trials
from tests.evaluation.release_simulation import Release, pass_rate
from tests.evaluation.simulation import World


def gate(new, old, tolerance, key="accuracy", images=1):
    people = np.arange(len(new)).repeat(images)
    ours, theirs = (Figure(key, mean(hits.repeat(images), people)) for hits in (new, old))
    return judge(ours, theirs, tolerance)


def test_the_gate_knows_which_way_is_worse():
    more, fewer = np.arange(2000) < 1000, np.arange(2000) < 900
    verdicts = [gate(fewer, more, tolerance).verdict for tolerance in (0.02, 0.05, 0.08)]
    assert verdicts == ["worse", "cannot tell", "pass"]
    assert gate(more, fewer, 0).ok
    assert gate(fewer, more, 0, key="eer").ok
    assert gate(more, fewer, 0.02, key="eer").verdict == "worse"


@pytest.mark.parametrize("images", [1, 100])
def test_models_that_always_agree_on_a_few_people_pass_no_small_tolerance(images):
    right = np.ones(40, bool)
    found = gate(right, right, 0.05, images=images)
    assert found.verdict == "cannot tell"
    assert -found.interval[0] >= stats.binomtest(0, 40).proportion_ci().high
    enough = np.ones(40 + found.more_people, bool)
    assert gate(enough, enough, 0.05, images=images).ok
    assert not gate(enough[5:], enough[5:], 0.05, images=images).ok


def test_many_pairs_of_few_people_do_not_narrow_the_interval_of_a_tar():
    people, (first, second) = np.arange(300) // 10, np.triu_indices(300, 1)
    same = people[first] == people[second]
    cosines = np.random.default_rng(0).normal(0.8 * same, 0.03)
    trials = Trials.listed(cosines, same, (first, second), (people[first], people[second]))
    figure = Figure("tar_at_far_0.01", trials.tar_at(0.01))
    assert -judge(figure, figure, 0.05).interval[0] >= stats.binomtest(0, 30).proportion_ci().high


def test_a_set_without_an_interval_never_passes():
    found = gate(np.ones(4, bool), np.zeros(4, bool), 0.005)
    assert (found.ok, found.interval) == (False, None)
    assert "about 769 people" in found.note


def test_the_advice_is_the_sample_size_of_mcnemars_test():
    rows = np.arange(1000)
    found = gate(rows >= 50, rows < 950, 0.005)
    needed = (stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) ** 2 * 0.1 / 0.005**2
    assert 1000 + found.more_people == pytest.approx(needed, rel=0.07)
    on_the_line = gate(rows >= 55, rows < 950, 0.005)
    assert (on_the_line.more_people, on_the_line.verdict) == (None, "cannot tell")


@pytest.mark.slow
def test_a_model_on_the_tolerance_seldom_passes_and_an_equal_one_mostly_does():
    listed = World(600, 4, 0.1, 0.3, listed=500)
    assert pass_rate(Release(listed, 0.02, 0.99), 0.02, 150) <= 0.05
    assert pass_rate(Release(listed, 0, 0.99), 0.02, 30) >= 0.7
    few = World(40, 6, 0.1, 0.4)
    assert pass_rate(Release(few, 0.05, 1, whole_people=True), 0.05, 100) <= 0.05
