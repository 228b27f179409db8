import pytest

from oneflow_face.config.load import load_settings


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
