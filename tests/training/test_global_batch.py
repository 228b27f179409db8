"""A step has the same images on any number of ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import batch_places
from oneflow_face.distributed.group import Group
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.select import check_engine
from oneflow_face.errors import UserError
from oneflow_face.launch.placement import Placement
from oneflow_face.models.spec import ModelSpec
from oneflow_face.training.init.resume import keep_global_batch
from oneflow_face.weights.checkpoint import Manifest
from tests.engines.torch.engines import Rig, gap


@given(st.integers(2, 5000), st.integers(1, 200), st.integers(2, 300))
def test_each_image_has_weight_once_and_no_pass_is_too_large(images, ranks, most):
    settings = Settings(global_batch_size=images, device_num_per_node=ranks, batch_size=most)
    places, weights = batch_places(settings)
    assert places.shape == (ranks, settings.passes * settings.pass_batch)
    assert places[weights == 1].tolist() == list(range(images))
    assert set(places[weights == 0]) <= set(range(images))
    assert 2 <= settings.pass_batch <= most
    assert (settings.passes - 1) * most * ranks < images
    assert np.ptp(weights.sum(1)) <= 1


def test_spare_places_change_no_gradient():
    whole, spare = (
        Rig(freeze_bn=True, global_batch_size=11, batch_size=size, sample_rate=0.5)
        .settle_statistics()
        .train(3, Rates(1e-7, 1e-3))
        for size in (11, 4)
    )
    assert (spare.settings.passes, spare.settings.pass_batch) == (3, 4)
    found, expected = spare.engine.read_stats(), whole.engine.read_stats()
    assert (found.loss, found.accuracy) == pytest.approx(
        (expected.loss, expected.accuracy), rel=1e-4
    )
    assert gap(spare.state(), whole.state(), "velocity") < 1e-2
    assert gap(spare.state(), whole.state(), "centres") < 1e-5


def saved_by(settings, **fields):
    fields |= {"model": ModelSpec("y1", 4), "settings": settings.model_dump(mode="json")}
    return Manifest(step=1, position=0, num_classes=2, fingerprint="", **fields)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"device_num_per_node": 4}, (1024, 2, 128)),
        ({"device_num_per_node": 16}, (1024, 1, 64)),
        ({"device_num_per_node": 3}, (1024, 3, 114)),
        ({"device_num_per_node": 4, "batch_size": 64}, (256, 1, 64)),
        ({"device_num_per_node": 2, "gradient_acc": 2}, (512, 2, 128)),
        ({"device_num_per_node": 4, "global_batch_size": 400}, (400, 1, 100)),
    ],
    ids=str,
)
def test_a_resume_keeps_the_global_batch_unless_a_batch_key_changed(changes, expected):
    of_an_earlier_release = saved_by(Settings(device_num_per_node=8))
    del of_an_earlier_release.settings["global_batch_size"]
    already_resumed = saved_by(Settings(device_num_per_node=5), global_batch=1024)
    for saved in (of_an_earlier_release, already_resumed):
        settings = keep_global_batch(Settings(**changes), saved, Group()).changed(lr=1)
        assert (settings.global_batch, settings.passes, settings.pass_batch) == expected
        assert settings.model_dump() == Settings(**changes, lr=1).model_dump()


def test_a_job_that_may_resume_starts_on_fewer_nodes_with_its_own_recipe():
    place, asked = Placement(0, 8, 0, 4, "127.0.0.1", 0, 0), Settings().with_nodes(3)
    with pytest.raises(UserError, match="ask for 3 ranks, but 8"):
        place.fitted(asked)
    fitted = place.fitted(asked.changed(resume="auto"))
    assert (fitted.world_size, fitted.global_batch) == (8, 3 * 4 * 128)
    by_hand = place.fitted(asked.changed(resume="auto", batch_size=192))
    assert keep_global_batch(by_hand, saved_by(asked), Group()).global_batch == 8 * 192


def test_the_older_key_holds_on_the_ranks_that_torchrun_starts():
    settings = load_settings("base", {"train_batch_size": 96})
    assert Placement(0, 8, 0, 4, "127.0.0.1", 0, 0).fitted(settings).global_batch == 96


def test_oneflow_refuses_to_accumulate_and_says_what_would_do():
    settings = Settings(engine="oneflow", device_num_per_node=3).keeping_batch(1024)
    with pytest.raises(UserError, match="global_batch_size=1024 batch_size=342"):
        check_engine(settings)
    check_engine(settings.changed(global_batch_size=1024, batch_size=342))
