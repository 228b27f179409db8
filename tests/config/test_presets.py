import pytest

from oneflow_face.bench.plan import on_ranks, plan_job
from oneflow_face.config.load import load_settings
from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.presets import preset_names

GIB = 2**30


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_fits_eight_large_devices(name):
    settings = load_settings(name)
    spec_from_settings(settings)
    counted = settings.changed(num_classes=settings.num_classes or 10_000, teacher=None)
    plan = plan_job(on_ranks(counted, 8), memory=80 * GIB)
    assert plan["complete"]
    assert plan["fits"], plan["parts_mb"]


def test_the_classification_preset_is_the_classic_recipe():
    settings = load_settings("imagenet_inception_v3")
    assert (settings.network, settings.image_size, settings.aug_level) == ("inception_v3", 299, 3)
    assert (settings.loss, settings.num_classes, settings.val_targets) == (
        "softmax",
        1000,
        ("val",),
    )
    assert (settings.num_epoch, settings.decay_epoch) == (80, (30, 60))
