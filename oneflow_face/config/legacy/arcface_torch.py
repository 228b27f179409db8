"""What a config file of arcface_torch means beyond what it says."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from oneflow_face.config.draft import Draft

log = logging.getLogger(__name__)

_ALWAYS = {"lr_schedule": "polynomial", "clip_grad_norm": 5, "margin_gradient": "straight"}
_CHECKPOINTED = ("vit_b", "vit_l", "vit_h")
_OWN_KEYS = {"rec", "dali"}
_SCHEDULE_KEYS = {"decay_epoch", "lr_steps", "lr_schedule"}
_COUNTED_IN_PASSES = {"val_every": "verbose", "log_every": "frequent"}
_DALI_AUGMENTATION = {"aug_low_resolution": 0.1, "aug_blur": 0.2}


def is_its_file(values: Mapping[str, Any]) -> bool:
    keys = values.keys()
    return "margin_list" in keys and bool(_OWN_KEYS & keys) and not _SCHEDULE_KEYS & keys


def implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """What its trainer does whatever the file says."""
    deep = str(values.get("network")).startswith(_CHECKPOINTED)
    return _ALWAYS | {"activation_checkpointing": deep}


def drop_sgd_momentum(draft: Draft) -> None:
    """Its `momentum` is left over from SGD, and never reaches AdamW."""
    in_a_file = not draft.on_command_line("momentum")
    if draft["optimizer"] == "adamw" and in_a_file and draft["momentum"] != 0.9:
        draft.drop("momentum", "arcface_torch's AdamW has a first beta of 0.9")


def count_in_steps(draft: Draft) -> None:
    """Its intervals count forward passes, of which a step has `gradient_acc`."""
    for key, spelling in _COUNTED_IN_PASSES.items():
        entry = draft.entries.get(key)
        if entry and entry.value and entry.spelling == spelling:
            draft.put(key, math.ceil(entry.value / draft["gradient_acc"]), entry)


def replace_dali_aug(draft: Draft) -> None:
    entry = draft.take("dali_aug")
    if entry and entry.value:
        for key, share in _DALI_AUGMENTATION.items():
            if entry.priority > draft.priority(key):
                draft.put(key, share, entry)
        log.warning(
            "%s turns on low resolution and blur, but not DALI's changes of colour. "
            "aug_level=2 has some.",
            entry.label,
        )
