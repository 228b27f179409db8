import pytest
from pydantic import ValidationError

from oneflow_face.config import reference
from oneflow_face.config.older_keys import ALIASES, NO_EFFECT, OlderKeys
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import LaunchSettings, Settings
from oneflow_face.errors import UserError


def test_settings_built_directly_fill_in_what_follows_from_them():
    settings = Settings(loss="cosface", sample_rate=0.5, fp16=False)
    assert (settings.loss_m2, settings.loss_m3) == (0, 0.4)
    assert (settings.partial_fc, settings.precision) == (True, "fp32")
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("scales", [(), (0.1, 0.01), (1.0, 0.1, 0.01)])
def test_both_conventions_of_scales_are_taken(scales):
    assert Settings(lr_steps=(5, 9), scales=scales).scales == scales


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lr_steps": (5, 9), "scales": (0.1,)}, "Give 2, or 3"),
        ({"decay_epoch": (5,), "scales": (1, 0.1, 0.01)}, "Give 1, or 2"),
        ({"decay_epoch": (5,), "scales": (-0.1,)}, "above 0"),
        ({"decay_epoch": (5, 5)}, "ascending"),
        ({"lr_steps": (9, 5)}, "ascending"),
        ({"num_nodes": 2}, "node_ips lists 1"),
        ({"node_ips": ("-v",)}, "leading dash"),
        ({"node_ips": ("a b",)}, "whitespace"),
        ({"ssh_user": "me\n"}, "ssh_user"),
        ({"profile_start": 5, "profile_stop": 4}, "before profile_start"),
        ({"profile_stop": 4}, "without profile_start"),
        ({"loss": "softmax", "loss_m3": 0.2}, "no scale or margin"),
        ({"loss": "adaface", "loss_m2": 0.2}, "no margin"),
        ({"min_random_scale": 1.2}, "above max_random_scale"),
        ({"sample_rate": 0.1, "model_parallel": False}, "split head"),
        ({"net_blocks": (1, 0, 1, 1)}, "at least one block"),
    ],
)
def test_settings_that_disagree_are_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        Settings(**fields)


def test_no_key_has_two_meanings():
    keys = [*Settings.model_fields, *OlderKeys.model_fields, *ALIASES, *NO_EFFECT]
    assert len(keys) == len(set(keys))
    assert set(ALIASES.values()) <= set(Settings.model_fields)


def test_the_reference_page_is_current():
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written == reference.page(), "run python -m oneflow_face.config.reference"
    assert all(f"| `{key}` |" in written for key in Settings.model_fields)


def test_a_changed_copy_is_checked_and_brings_what_follows():
    settings = Settings(lr=0.3).changed(loss="cosface", sample_rate=0.5)
    assert settings == Settings(lr=0.3, loss="cosface", sample_rate=0.5)
    for changes, message in [
        ({"node_ips": ("not an address",)}, "whitespace"),
        ({"num_classes": 1}, "num_classes"),
        ({"num_class": 10}, "num_class"),
    ]:
        with pytest.raises(UserError, match=message):
            settings.changed(**changes)


def test_a_section_is_checked_alone():
    assert LaunchSettings(device_num_per_node=2).world_size == 2
    with pytest.raises(ValidationError, match="node_ips lists 1"):
        LaunchSettings(num_nodes=2)


def test_nodes_without_an_address_survive_a_round_trip():
    settings = Settings().with_nodes(3, device_num_per_node=2)
    assert Settings.model_validate_json(settings.model_dump_json()).world_size == 6


def test_marks_are_asked_of_any_section():
    assert set(Settings.marked(Mark.SECRET)) == {"ssh_options", "sacred_mongo_host"}
    assert LaunchSettings.marked(Mark.SECRET) == ("ssh_options",)
