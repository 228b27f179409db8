import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from oneflow_face.inference import search as module


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(0, 70), st.integers(1, 6), st.integers(5, 40))
def test_tiles_find_what_a_full_sort_finds(queries, rows, k, tile):
    random = np.random.default_rng([queries, rows])
    # Small whole numbers, so that products are exact and many are equal.
    asked, gallery = (random.integers(-2, 3, (n, 4)).astype(np.float16) for n in (queries, rows))
    barred = random.random((queries, rows)) < random.random((queries, 1))
    usual, module.TILE = module.TILE, tile
    try:
        found = module.search(asked, gallery, k, exclude=lambda some, rows: barred[some, rows])
    finally:
        module.TILE = usual
    scores = np.where(barred, -np.inf, asked.astype(float) @ gallery.T)
    scores = np.hstack([scores, np.full((queries, k), -np.inf)])
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, axis=1)
    assert np.array_equal(found.scores, best)
    assert np.array_equal(found.rows, np.where(best > -np.inf, order, -1))
