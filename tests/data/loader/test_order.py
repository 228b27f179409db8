import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.loader.order import SampleOrder


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 7, 64]))
def test_every_epoch_holds_every_image_once(count, seed, run):
    epochs = SampleOrder(count, seed, run=run).images(0, 3 * count).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()


@given(st.integers(100, 2000), st.integers(0, 5000), st.integers(1, 500), st.sampled_from([1, 3]))
def test_any_stretch_is_that_stretch_of_the_whole_stream(count, start, length, run):
    order = SampleOrder(count, 5, run=run)
    assert np.array_equal(
        order.images(start, start + length), order.images(0, start + length)[start:]
    )


def test_epochs_and_seeds_are_unrelated_and_batches_mix_a_sorted_dataset():
    first, second = SampleOrder(10_000, 0).images(0, 20_000).reshape(2, -1)
    others = (
        second,
        SampleOrder(10_000, 1).images(0, 10_000),
        np.arange(10_000),
        np.roll(first, 1),
    )
    assert all(abs(np.corrcoef(first, other)[0, 1]) < 0.04 for other in others)
    assert len(np.unique(first[:64] // 10)) > 55


def test_long_runs_are_read_together_and_still_mix_identities():
    images = SampleOrder(1_000_000, 0, run=64).images(0, 64 * 256)
    assert len(np.unique(images // 64)) == 256
    assert np.ptp(images) > 900_000
    assert len(np.unique(images[:128] // 64)) > 85


def test_without_shuffling_the_order_is_the_stored_one():
    assert SampleOrder(3, 0, shuffle=False).images(2, 7).tolist() == [2, 0, 1, 2, 0]


def test_the_order_is_fixed_between_releases():
    """A checkpoint's position means nothing if this changes."""
    assert SampleOrder(42_000_000, 0).images(0, 3).tolist() == [11827295, 35076337, 35921252]
