import io
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.formats.ofrecord import records as ofrecord
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.order import SampleOrder
from oneflow_face.data.loader.training_data import StoredImages, SyntheticImages
from oneflow_face.distributed.shard import Shard

COUNT, BROKEN = 48, 17


def picture(number):
    """Its red is its number, and only its left half is green."""
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[..., 0], pixels[:, :8, 1] = number, 255
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(params=[[48], [5, 0, 43], [3] * 16], ids=["1 part", "3 parts", "16 parts"])
def training_data(request, tmp_path):
    numbers = iter(range(COUNT))
    for part, size in enumerate(request.param):
        records = (
            ofrecord.encode_record({"encoded": [b"" if n == BROKEN else picture(n)], "label": [n]})
            for n in islice(numbers, size)
        )
        (tmp_path / f"part-{part}").write_bytes(b"".join(records))
    return StoredImages(OFRecordImages(tmp_path), COUNT)


def stream(training_data, ranks, steps, step=0, position=0, **changes):
    """Each step's batches, one for each rank, with a global batch of 20."""
    settings = Settings(image_size=16, batch_size=20 // ranks, device_num_per_node=ranks, **changes)
    taken = []
    for rank in range(ranks):
        with closing(
            Loader(settings, training_data, Shard(0, COUNT), rank, step, position)
        ) as loader:
            taken.append(list(islice(loader, steps)))
    return list(zip(*taken, strict=True))


def joined(steps, field):
    return np.concatenate([getattr(batch, field) for batches in steps for batch in batches])


@pytest.mark.parametrize("ranks", [2, 4])
def test_any_part_count_gives_any_rank_count_the_same_global_batches(training_data, ranks):
    assert np.array_equal(
        joined(stream(training_data, ranks, 5), "images"),
        joined(stream(training_data, 1, 5), "images"),
    )


def test_each_epoch_has_each_image_once_with_its_label_and_a_broken_one_weighs_nothing(
    training_data,
):
    steps = stream(training_data, 2, 5)
    labels = np.concatenate([batches[0].labels for batches in steps])
    assert (np.sort(labels[:96].reshape(2, COUNT)) == np.arange(COUNT)).all()
    readable = joined(steps, "weights") == 1
    assert np.array_equal(readable, labels != BROKEN)
    assert np.array_equal(joined(steps, "images")[readable, 0, 0, 0], labels[readable])
    (problem,) = set(joined(steps, "problems"))
    assert "part-" in problem


def test_about_half_of_the_images_are_mirrored_unless_that_is_off(training_data):
    def mirrored(**changes):
        return (
            joined(stream(training_data, 1, 10, **changes), "images")[:, 0, -1, 1] == 255
        ).mean()

    assert 0.35 < mirrored() < 0.65
    assert mirrored(mirror=False) == 0


def test_a_loader_that_starts_mid_run_gives_the_same_batches(training_data):
    whole = stream(training_data, 2, 5, sample_rate=0.6)
    resumed = stream(training_data, 2, 2, step=3, position=60, sample_rate=0.6)
    for field in ("images", "labels", "rows"):
        assert np.array_equal(joined(resumed, field), joined(whole[3:], field))


@pytest.mark.parametrize(("batch", "threads"), [(1000, 1), (1500, 3), (4100, 2)])
def test_a_long_run_follows_the_order_step_by_step(batch, threads):
    settings = Settings(
        image_size=16, batch_size=batch, device_num_per_node=1, decode_threads=threads
    )
    training_data = SyntheticImages(5000, 10**6, 16, 0)
    with closing(
        Loader(settings, training_data, Shard(0, 10**6), 0, step=4, position=77)
    ) as loader:
        batches = list(islice(loader, 6))
    assert [each.step for each in batches] == [5, 6, 7, 8, 9, 10]
    expected = training_data.labels(SampleOrder(5000, settings.seed).images(77, 77 + 6 * batch))
    assert np.array_equal(joined([batches], "labels"), expected)


def test_synthetic_labels_are_varied():
    labels = SyntheticImages(1000, 10**8, 16, 0).labels(np.arange(1000))
    assert len(set(labels)) > 990
    assert 9 * 10**7 < labels.max() < 10**8
