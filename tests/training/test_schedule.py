import math

import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.training.schedule import Schedule


def schedule(images=995, step=0, position=0, **changes):
    return Schedule(Settings(**{"batch_size": 10, "lr": 1} | changes), images, step, position)


def rates(plan, *steps):
    return pytest.approx([plan.rates(step).lr for step in steps])


@pytest.mark.parametrize("scales", [(), (0.1, 0.01), (1.0, 0.1, 0.01)])
@pytest.mark.parametrize("boundaries", [{"lr_steps": (100, 300)}, {"decay_epoch": (1, 3)}])
def test_the_step_after_a_boundary_still_has_the_earlier_rate(boundaries, scales):
    plan = schedule(scales=scales, **boundaries)
    assert rates(plan, 1, 101, 102, 301, 302) == [1, 1, 0.1, 0.1, 0.01]


@pytest.mark.parametrize(
    ("shape", "midway"),
    [
        ({"lr_schedule": "polynomial"}, 0.75),
        ({"lr_schedule": "polynomial", "lr_power": 2}, 0.75**2),
        ({"lr_schedule": "cosine"}, (1 + math.sqrt(0.5)) / 2),
    ],
)
def test_the_rate_rises_to_its_peak_and_then_falls_without_reaching_zero(shape, midway):
    plan = schedule(num_epoch=5, warmup_epoch=1, **shape)
    assert rates(plan, 1, 50, 100, 101, 201) == [0.01, 0.5, 1, 1, midway]
    assert 0 < plan.rates(plan.total_steps).lr < 0.003


def test_max_steps_leaves_the_schedule_alone():
    whole, cut = (schedule(lr_schedule="cosine", max_steps=steps) for steps in (None, 7))
    assert (whole.last_step, cut.last_step, cut.rates(7)) == (2000, 7, whole.rates(7))


def test_after_a_resume_with_twice_the_batch_epochs_go_by_images():
    options = {"images": 1000, "num_epoch": 4, "decay_epoch": (3,), "batch_size": 20}
    plan = schedule(step=200, position=2000, **options)
    assert (plan.total_steps, plan.epoch(250)) == (300, 3)
    assert rates(plan, 251, 252) == [1, 0.1]


def test_rates_scale_with_the_global_batch_only_when_asked():
    options = {"device_num_per_node": 2, "gradient_acc": 3, "head_lr": 0.5}
    assert schedule(**options).rates(1).lr == 1
    scaled = schedule(lr_reference_batch=120, **options).rates(1)
    assert (scaled.lr, scaled.head_lr) == (0.5, 0.25)


def test_margins_and_backbone_come_in_on_time():
    plan = schedule(margin_warmup_epoch=1, freeze_backbone_steps=2)
    assert [plan.rates(step).margin for step in (1, 51, 101, 500)] == [0, 0.5, 1, 1]
    assert [plan.rates(step).backbone_frozen for step in (2, 3)] == [True, False]


def test_profiled_steps_can_be_given_in_epochs():
    assert schedule(profile_start=3, profile_stop=5).profiled_steps() == range(3, 6)
    by_epoch = schedule(profile_start=2, profile_stop=3, profile_unit="epoch")
    assert by_epoch.profiled_steps() == range(101, 301)


@pytest.mark.parametrize(("first", "count"), [(25, 0), (26, 1)])
def test_a_profile_that_the_run_never_reaches_gets_a_warning(monkeypatch, first, count):
    warnings = []
    monkeypatch.setattr("oneflow_face.training.schedule.log.warning", lambda *a: warnings.append(a))
    schedule(profile_start=first, max_steps=25, lr_steps=(9,)).profiled_steps()
    assert len(warnings) == count


def test_the_old_table_config_keeps_its_units(shared_data, monkeypatch):
    warnings = []
    monkeypatch.setattr("oneflow_face.training.schedule.log.warning", lambda *a: warnings.append(a))
    words = ["--network", "r100", "--dataset", "emore", "--loss", "arcface"]
    plan = Schedule(load_settings(shared_data / "user_configs" / "table_config.py", words), 5822653)
    assert plan.total_steps == 17 * math.ceil(5822653 / 512)
    assert rates(plan, 100_001, 100_002, 160_002) == [0.1, 0.01, 0.0001]
    # Its intervals of 5000 are in epochs.
    assert plan.checkpoint_every == plan.steps_per_epoch
    assert plan.val_every == 5000 * plan.steps_per_epoch
    assert not warnings


@pytest.mark.parametrize("interval", [{"val_every_epochs": 8}, {"val_every": 800}])
def test_a_run_that_is_shorter_than_its_interval_validates_at_its_end(messages, interval):
    plan = schedule(num_epoch=3, lr_schedule="cosine", checkpoint_every_epochs=8, **interval)
    assert [step for step in range(1, 301) if plan.falls_on(step, plan.val_every)] == [300]
    assert plan.checkpoint_every == 100
    assert not [record for record in messages.records if record.levelname == "WARNING"]
