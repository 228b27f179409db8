import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.loader.shard import Shard, sample_rows, shard_of
from oneflow_face.engines.centres import initial_centres


@given(st.integers(1, 10**8), st.integers(1, 70))
def test_shards_tile_the_classes_evenly(classes, size):
    shards = [shard_of(classes, rank, size) for rank in range(size)]
    assert [shard.start for shard in shards] + [classes] == [0] + [shard.stop for shard in shards]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@given(
    st.integers(0, 50),
    st.integers(1, 100),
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


@given(st.integers(1, 10_000), st.integers(1, 5))
def test_first_centres_do_not_depend_on_the_rank_count(classes, size):
    def centres(shard):
        return [block for _, block in initial_centres(shard, 3, seed=1)]

    pieces = [block for rank in range(size) for block in centres(shard_of(classes, rank, size))]
    assert np.array_equal(np.concatenate(pieces), np.concatenate(centres(Shard(0, classes))))
