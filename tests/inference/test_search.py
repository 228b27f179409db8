import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneflow_face.inference.search import Search, search
from oneflow_face.inference.tile_device import NumpyDevice
from oneflow_face.inference.torch_device import TorchDevice

on_each_device = pytest.mark.parametrize(
    "device_with", [NumpyDevice, lambda tile: TorchDevice("cpu", tile)], ids=["numpy", "torch"]
)


@on_each_device
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(0, 70), st.integers(1, 6), st.integers(5, 40))
def test_tiles_find_what_a_full_sort_finds(device_with, queries, rows, k, tile):
    random = np.random.default_rng([queries, rows])
    # Small whole numbers, so that products are exact and many are equal.
    asked, gallery = (random.integers(-1, 2, (n, 3)).astype(np.float16) for n in (queries, rows))
    gallery.flags.writeable = False
    people = tuple(random.integers(1 + tile % 4, size=n) for n in (queries, rows))
    found = search(asked, gallery, k, device=device_with(tile), people=people)
    scores = np.where(people[0][:, None] == people[1], -np.inf, asked.astype(float) @ gallery.T)
    scores = np.hstack([scores, np.full((queries, k), -np.inf)])
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, axis=1)
    assert np.array_equal(found.scores, best)
    assert np.array_equal(found.rows, np.where(best > -np.inf, order, -1))


@on_each_device
def test_an_entry_scores_as_its_best_sub_centre_in_float64(device_with):
    random = np.random.default_rng(0)
    asked, centres = (random.normal(size=s).astype(np.float16) for s in ((9, 512), (50, 3, 512)))
    running = Search(asked, 4, device=device_with(16))
    running.add(centres.reshape(50, -1), 100 + np.arange(50))
    scores = np.einsum("qw,csw->qcs", asked.astype(float), centres).max(axis=2)
    assert np.array_equal(running.nearest.rows, 100 + np.argsort(-scores)[:, :4])
    assert running.nearest.scores == pytest.approx(-np.sort(-scores)[:, :4], rel=2e-6)


@on_each_device
@pytest.mark.parametrize("spread", [1, 0], ids=["distinct", "all equal"])
def test_only_candidates_leave_the_device(device_with, spread):
    asked, gallery = (1 + spread * np.random.default_rng(n).normal(size=(n, 8)) for n in (99, 3000))
    device, sizes = device_with(1000), []
    fetch = device.fetch
    device.fetch = lambda array: sizes.append(np.prod(array.shape)) or fetch(array)
    search(asked, gallery, 2, device=device)
    assert 0 < sum(sizes) < len(asked) * len(gallery) / 100
