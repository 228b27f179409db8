import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.training.schedule import Schedule


@pytest.fixture
def theirs(flat):
    """Write a file in arcface_torch's manner, over a base.py in its manner."""
    flat(
        "base",
        margin_list=(1.0, 0.5, 0.0),
        output="from_base",
        optimizer="sgd",
        momentum=0.9,
        gradient_acc=1,
        interclass_filtering_threshold=0,
        verbose=2000,
        frequent=10,
        seed=2048,
        num_workers=2,
        dali=False,
        dali_aug=False,
        wandb_key="secret",
    )
    return lambda **values: flat("wf4m_r50", **{"rec": "/faces", "output": None} | values)


def test_a_file_gets_what_its_trainer_implies(theirs):
    settings = load_settings(theirs())
    assert (settings.lr_schedule, settings.lr_power) == ("polynomial", 1)
    assert (settings.clip_grad_norm, settings.margin_gradient) == (5, "straight")
    assert (settings.ofrecord_path, settings.output) == ("/faces", "runs/wf4m_r50")
    assert (settings.val_every, settings.log_every) == (2000, 10)
    assert (settings.seed, settings.decode_threads, settings.aug_blur) == (2048, 2, 0)


def test_what_is_implied_can_be_overridden(theirs):
    settings = load_settings(theirs(margin_gradient="exact"), ["clip_grad_norm=None"])
    assert (settings.margin_gradient, settings.clip_grad_norm) == ("exact", None)


def test_only_the_deep_vits_are_checkpointed(theirs):
    path = theirs(network="vit_b_dp005_mask_005")
    assert load_settings(path).activation_checkpointing
    assert not load_settings(path, ["network=vit_t"]).activation_checkpointing


def test_a_file_that_names_its_parts_is_still_recognised(theirs):
    assert load_settings(theirs(rec=None, ofrecord_path="/parts")).lr_schedule == "polynomial"


def test_intervals_in_passes_become_steps(theirs):
    path = theirs(gradient_acc=8)
    settings = load_settings(path)
    assert (settings.val_every, settings.log_every) == (250, 2)
    assert load_settings(path, ["val_every=2000"]).val_every == 2000


def test_a_files_momentum_does_not_reach_adamw(theirs, caplog):
    path = theirs(optimizer="adamw", momentum=0.5)
    assert load_settings(path).momentum == 0.9
    assert "momentum: " in caplog.text
    assert load_settings(path, ["momentum=0.8"]).momentum == 0.8


def test_a_rate_of_zero_samples_only_the_positives(theirs):
    settings = load_settings(theirs(sample_rate=0))
    assert (settings.sample_rate, settings.partial_fc) == (0, True)


def test_dali_aug_becomes_low_resolution_and_blur(theirs, caplog):
    settings = load_settings(theirs(dali=True, dali_aug=True), ["aug_blur=0.5"])
    assert (settings.aug_low_resolution, settings.aug_blur) == (0.1, 0.5)
    assert "not DALI's changes of colour" in caplog.text
    assert "secret" not in caplog.text + settings.model_dump_json()


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_file_of_2021_scales_its_rate_and_clips(flat, caplog, ranks):
    path = flat(rec="/faces", lr=0.1, batch_size=128, warmup_epoch=-1, decay_epoch=[10, 16])
    settings = load_settings(path, {"device_num_per_node": ranks})
    schedule, peak = Schedule(settings, 102_400), 0.1 / 512 * 128 * ranks
    rates = [schedule.rates(epoch * schedule.steps_per_epoch).lr for epoch in (1, 11, 17)]
    assert rates == pytest.approx([peak, peak / 10, peak / 100])
    assert (settings.clip_grad_norm, settings.margin_gradient) == (5, "exact")
    assert "of 2021, which implies lr_reference_batch=512, clip_grad_norm=5." in caplog.text


@pytest.mark.parametrize("signs", [{"score": None}, {"dali": False}])
def test_a_file_of_early_2022_decays_with_power_2(flat, caplog, signs):
    path = flat(rec="/faces", lr=0.4, num_epoch=10, warmup_epoch=2, **signs)
    schedule = Schedule(load_settings(path, ["clip_grad_norm=3"]), 12_800)
    for step in (200, 600, 999):
        assert schedule.rates(step + 1).lr == pytest.approx(0.4 * (1 - (step - 200) / 800) ** 2)
    assert "early 2022, which implies lr_schedule=polynomial, lr_power=2." in caplog.text


@pytest.mark.parametrize("sign", [{"model_parallel": True}, {"lr_schedule": "step"}])
def test_other_files_with_rec_imply_nothing(flat, caplog, sign):
    settings = load_settings(flat(rec="/faces", decay_epoch=[10], **sign))
    assert (settings.lr_reference_batch, settings.clip_grad_norm) == (None, None)
    assert "implies" not in caplog.text
