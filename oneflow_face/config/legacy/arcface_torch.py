"""The settings that arcface_torch's trainers apply although their config files omit them."""

import logging
from collections.abc import Mapping
from typing import Any

from oneflow_face.config.layers import LayeredConfig
from oneflow_face.config.legacy.dialect import Dialect

log = logging.getLogger(__name__)

_CHECKPOINTED = ("vit_b", "vit_l", "vit_h")
_OUR_SCHEDULE_KEYS = {"lr_steps", "lr_schedule"}
# oneflow_face's flat files descend from those of 2021, and some still have `rec`.
_ONEFLOW_FACE_KEYS = {
    *("model_parallel", "partial_fc", "eval_ofrecord_path"),
    *("train_data_part_num", "ofrecord_part_num", "part_name_suffix_length"),
}
_COUNTED_IN_PASSES = {"val_every": "verbose", "log_every": "frequent"}
_DALI_AUGMENTATION = {"aug_low_resolution": 0.1, "aug_blur": 0.2}


def dialect_of(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Dialect | None:
    """Return the arcface_torch trainer that a file was written for, or None if it is ours."""
    keys = values.keys()
    if keys & _OUR_SCHEDULE_KEYS:
        return None
    polynomial = {"lr_schedule": "polynomial", "clip_grad_norm": 5}
    if "margin_list" in keys:
        if "decay_epoch" in keys or not keys & {"rec", "dali"}:
            return None
        implied = polynomial | {"lr_power": 1, "margin_gradient": "straight"}
        if str(overrides.get("network", values.get("network"))).startswith(_CHECKPOINTED):
            implied["activation_checkpointing"] = True
        if "wandb_project" in keys:
            implied["using_wandb"] = False
        return Dialect("arcface_torch", implied)
    if "rec" not in keys or keys & _ONEFLOW_FACE_KEYS:
        return None
    if keys & {"score", "dali"}:
        return Dialect("arcface_torch of early 2022", polynomial | {"lr_power": 2})
    if "decay_epoch" in keys:
        return Dialect("arcface_torch of 2021", {"lr_reference_batch": 512, "clip_grad_norm": 5})
    return None


def drop_sgd_momentum(config: LayeredConfig) -> None:
    """Drop a file's `momentum` under AdamW, because arcface_torch passes it only to SGD."""
    in_a_file = not config.on_command_line("momentum")
    if config["optimizer"] == "adamw" and in_a_file and config["momentum"] != 0.9:
        config.drop("momentum", "arcface_torch's AdamW has a first beta of 0.9")


def count_in_steps(config: LayeredConfig) -> None:
    """Convert arcface_torch's intervals, which count forward passes, into optimiser steps."""
    for key, spelling in _COUNTED_IN_PASSES.items():
        entry = config.entries.get(key)
        if entry and entry.value and entry.spelling == spelling:
            config.put(key, -(-entry.value // config["gradient_acc"]), entry)


def replace_dali_aug(config: LayeredConfig) -> None:
    entry = config.pop("dali_aug")
    if entry and entry.value:
        for key, share in _DALI_AUGMENTATION.items():
            if entry.priority > config.priority(key):
                config.put(key, share, entry)
        log.warning(
            "%s turns on low resolution and blur, but not DALI's changes of colour. "
            "aug_level=2 has some.",
            entry.label,
        )
