import io
import logging

import numpy as np
import pytest
from PIL import Image

from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.loader.draw import WeightedDraw, open_draw, person_weights
from oneflow_face.data.loader.order import SampleOrder
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.training.job import train
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource

PEOPLE = {"web/public": {"ann": 12, "bea": 4, "cy": 1}, "own": {"ann": 1, "dan": 2}}


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_draws_every_person_and_image_as_expected_to_within_one(seed):
    random = np.random.default_rng(seed)
    counts, balance = np.minimum(random.zipf(1.6, 40), 200), random.choice([0, 0.5, 1])
    labels = random.permutation(np.repeat(np.arange(40) * 3, counts))
    draw = WeightedDraw(labels, person_weights(counts, balance))
    order = SampleOrder(len(labels), seed, draw=draw)
    epochs = order.images(0, 30 * len(labels)).reshape(30, -1)
    expected = len(labels) * counts ** (1.0 - balance) / (counts ** (1.0 - balance)).sum()
    of_image = (expected / counts)[labels // 3]
    for images in epochs:
        assert np.abs(np.bincount(labels[images] // 3, minlength=40) - expected).max() < 1.001
        assert np.abs(np.bincount(images, minlength=len(labels)) - of_image).max() < 1.001
    mean = np.bincount(epochs.ravel(), minlength=len(labels)) / 30
    assert np.abs(mean - of_image).max() < 0.4
    start = int(random.integers(5 * len(labels)))
    assert np.array_equal(order.images(start, start + 99), epochs.ravel()[start : start + 99])


def test_the_ends_of_the_line_fall_on_people_who_have_weight():
    draw = WeightedDraw(np.array([0, 1, 1, 2]), np.array([0.0, 1.0, 0.0]))
    assert draw.images_at(np.array([0.0, 1.0])).tolist() == [1, 2]


@pytest.fixture
def merged(tmp_path):
    random = np.random.default_rng(0)
    for source, people in PEOPLE.items():
        for name, count in people.items():
            (folder := tmp_path / source / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(256, size=(16, 16, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
                (folder / f"{number}.jpg").write_bytes(file.getvalue())
    sources, reading = [tmp_path / source for source in PEOPLE], SourceOptions(shared_names="merge")
    convert(sources, tmp_path / "merged", image_size=16, reading=reading)
    return tmp_path / "merged"


def shares(folder, **settings):
    dataset = OFRecordImages(folder)
    order = SampleOrder(len(dataset), 0, draw=open_draw(Settings(**settings), dataset))
    drawn = np.bincount(dataset.labels[order.images(0, 20_000)], minlength=4) / 20_000
    return {dataset.names[label]: share for label, share in enumerate(drawn)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (13 / 20, 4 / 20, 1 / 20, 2 / 20)),
        ({"class_balance": 1}, (1 / 4, 1 / 4, 1 / 4, 1 / 4)),
        ({"source_weights": (3, 1)}, (13 / 24, 4 / 24, 1 / 24, 1 / 4)),
        ({"source_weights": ("own:1", "public:3")}, (13 / 24, 4 / 24, 1 / 24, 1 / 4)),
        ({"source_weights": ("web:1", "own/:1"), "class_balance": 1}, (1 / 6, 1 / 6, 1 / 6, 1 / 2)),
        ({"source_weights": (0, 1)}, (0, 0, 0, 1)),
    ],
)
def test_a_shared_person_counts_under_the_first_source(merged, settings, expected):
    expected = dict(zip(("ann", "bea", "cy", "dan"), expected, strict=True))
    assert shares(merged, **settings) == pytest.approx(expected, abs=0.005)


def test_a_table_that_a_spreadsheet_sorted_and_saved_gives_the_same_draw(merged):
    before, table = shares(merged, source_weights=(3, 1)), merged / "classes.csv"
    header, *rows = table.read_text().replace(",", ";").splitlines()
    table.write_text("\r\n".join([header.title(), *reversed(rows)]), encoding="utf-8-sig")
    assert shares(merged, source_weights=(3, 1)) == before


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ((1, 1, 1), r"one weight for each source .*public, \S+own"),
        (("own:1",), "one weight for each source"),
        (("own:1", "own:2"), "one weight for each source"),
        (("own:1", "pub:2"), "'pub', which fits none"),
    ],
)
def test_weights_that_do_not_fit_the_sources_are_refused(merged, weights, message):
    with pytest.raises(UserError, match=message):
        shares(merged, source_weights=weights)


def test_a_dataset_that_shows_no_merge_is_refused(merged):
    convert([merged.parent / "own"], merged.parent / "alone", image_size=16)
    with pytest.raises(UserError, match="only one source"):
        shares(merged.parent / "alone", source_weights=(1,))
    (merged / "classes.csv").write_text("label,name\n0,ann\n")
    with pytest.raises(UserError, match="no `source` for label 0"):
        shares(merged, source_weights=(1, 1))


@pytest.mark.slow
def test_a_run_gives_each_sources_share_and_resumes_exactly(merged, tmp_path, caplog):
    def weights_after(name, **more):
        job = {"network": "slim", "image_size": 16, "embedding_size": 8, "batch_size": 8}
        job |= {"ofrecord_path": merged, "output": tmp_path / name, "source_weights": (1, 1)}
        job |= {"total_steps": 4, "graph": False, "device": "cpu"}
        train(load_settings("base", job | more), RankContext(), {})
        return open_weights(ModelSource(tmp_path / name), to_build=False)[1]

    caplog.set_level(logging.INFO)
    whole = weights_after("whole")
    assert "own has 10% of the images, and 50% of the draw." in caplog.text
    weights_after("halves", max_steps=1)
    np.testing.assert_equal(weights_after("halves", resume=True), whole)
    other = weights_after("other", source_weights=(9, 1))
    assert not np.array_equal(other["fc.weight"], whole["fc.weight"])
