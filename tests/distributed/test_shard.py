import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from oneflow_face.distributed import shard as sampling
from oneflow_face.distributed.shard import Shard, sample_rows, shard_of
from oneflow_face.engines.centres import initial_centres


@given(st.integers(1, 10**8), st.integers(1, 70))
def test_shards_tile_the_classes_evenly(classes, size):
    shards = [shard_of(classes, rank, size) for rank in range(size)]
    assert [shard.start for shard in shards] + [classes] == [0] + [shard.stop for shard in shards]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@given(
    st.integers(0, 50),
    st.integers(1, 100) | st.integers(16_000, 40_000),
    st.lists(st.integers(0, 160), min_size=1, max_size=40),
    st.floats(0.001, 0.999),
)
def test_sampling_keeps_every_positive_and_fills_the_budget(start, length, labels, rate):
    shard, labels = Shard(start, start + length), np.array(labels)
    rows, targets = sample_rows(shard, labels, rate, seed=3, step=9)
    here = (labels >= shard.start) & (labels < shard.stop)
    assert len(rows) == max(int(length * rate), 1, len(set(labels[here])))
    assert (np.diff(rows) > 0).all()
    assert 0 <= rows[0] <= rows[-1] < length
    assert np.array_equal(rows[targets[here]] + start, labels[here])
    assert (targets[~here] == -1).all()


def test_negatives_are_drawn_evenly_and_afresh_each_step():
    labels = np.array([0, 7, 19])
    draws = [sample_rows(Shard(0, 20), labels, 0.5, 0, step)[0] for step in range(1000)]
    shares = np.bincount(np.concatenate(draws)) / 1000
    assert (shares[labels] == 1).all()
    assert np.abs(np.delete(shares, labels) - 7 / 17).max() < 0.05


@pytest.mark.parametrize("total", [9, 50])
def test_the_draw_for_large_shards_makes_every_pair_equally_likely(total, monkeypatch):
    monkeypatch.setattr(sampling, "_SHUFFLED_CLASSES", 0)
    random, pairs = np.random.default_rng(0), np.zeros((total, total))
    for _ in range(8000):
        pairs[tuple(sampling._ascending_sample(random, total, 2))] += 1
    assert not np.tril(pairs).any()
    assert stats.chisquare(pairs[np.triu_indices(total, 1)]).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_in_a_large_shard_classes_are_equally_likely_and_neighbours_independent(rate):
    labels, steps, taken = np.array([0, 7, 8, 19_999]), 600, np.zeros((600, 20_000), bool)
    for step in range(steps):
        taken[step, sample_rows(Shard(0, 20_000), labels, rate, 0, step)[0]] = True
    assert taken[:, labels].all()
    taken = np.delete(taken, labels, axis=1)
    chance = taken.mean()
    scores = (taken.sum(0) - steps * chance) / np.sqrt(steps * chance * (1 - chance))
    assert abs(scores.var() - 1) < 0.04
    assert max(abs(scores[:50].mean()), abs(scores[-50:].mean())) < 0.5
    for earlier, later in ((taken[:, :-1], taken[:, 1:]), (taken[:-1], taken[1:])):
        assert abs((earlier & later).mean() - chance**2) / (chance * (1 - chance)) < 0.002


def test_a_draw_holds_nothing_for_each_class():
    rows, _ = sample_rows(Shard(0, 10**13), np.array([5]), 1e-9, 0, 1)
    assert len(rows) == 10_000
    assert stats.kstest(rows / 10**13, "uniform").pvalue > 0.001


def test_first_centres_are_alike_in_every_block_and_unrelated():
    blocks = [block for _, block in initial_centres(Shard(0, 3 * 4096), 64, seed=1)]
    for block in blocks:
        assert abs(block.mean()) < 1e-4
        assert abs(block.std() - 0.01) < 1e-4
    assert np.abs(np.corrcoef([block.ravel() for block in blocks]) - np.eye(3)).max() < 0.01
    assert not list(initial_centres(Shard(5, 5), 64, seed=1))


@given(st.integers(1, 10_000), st.integers(1, 5))
def test_first_centres_do_not_depend_on_the_rank_count(classes, size):
    def centres(shard):
        return [block for _, block in initial_centres(shard, 3, seed=1)]

    pieces = [block for rank in range(size) for block in centres(shard_of(classes, rank, size))]
    assert np.array_equal(np.concatenate(pieces), np.concatenate(centres(Shard(0, classes))))
