"""Turning the keys of `OlderKeys`, and what the earlier oneflow_face meant, into settings."""

from collections.abc import Mapping
from typing import Any

from oneflow_face.config.draft import Draft
from oneflow_face.config.legacy.arcface_torch import count_in_steps, replace_dali_aug
from oneflow_face.config.legacy.keys import OLD_SETS
from oneflow_face.config.losses import LOSS_KEYS
from oneflow_face.errors import UserError

_ONEFLOW_FACE_KEYS = {"eval_ofrecord_path", "train_data_part_num", "part_name_suffix_length"}
# The settings that a key becomes, in steps and in epochs.
_IN_TRAIN_UNITS = {
    "train_iter": ("total_steps", "num_epoch"),
    "iter_num_in_snapshot": ("checkpoint_every", "checkpoint_every_epochs"),
    "validation_interval": ("val_every", "val_every_epochs"),
}
_DEFAULT_TRACE = (11, 20)


def translate(draft: Draft) -> None:
    """Replace every older key but `models_root`, which waits for the run's name."""
    for rule in (_units, _global_batch, _margins, _batch_norm, _rec, _validation, _nvprof):
        rule(draft)
    count_in_steps(draft)
    replace_dali_aug(draft)


def adjust_older_mobilefacenet(draft: Draft, values: Mapping[str, Any], origin: str) -> None:
    """In the earlier oneflow_face, mbf was y1, and ended in GDC whatever `fc_type` said."""
    older = _ONEFLOW_FACE_KEYS & values.keys() or str(values.get("warmup_epoch")) == "-1"
    if not older or "margin_list" in values or draft["network"] not in ("mbf", "y1"):
        return
    if draft["fc_type"] in ("E", "FC") and not draft.on_command_line("fc_type"):
        draft.drop("fc_type", "this file's MobileFaceNet ends in GDC")
    if draft["network"] == "mbf" and not draft.on_command_line("network"):
        raise UserError(
            f"{origin} looks like a file of the earlier oneflow_face, where mbf meant y1. Add "
            "network=y1 for that network, or network=mbf for arcface_torch's wider one."
        )


def _units(draft: Draft) -> None:
    if not any(key in draft for key in _IN_TRAIN_UNITS):
        draft.drop("train_unit", "nothing is counted in it")
    for key, (steps, epochs) in _IN_TRAIN_UNITS.items():
        if entry := draft.take(key):
            draft.offer(epochs if draft["train_unit"] == "epoch" else steps, entry.value, entry)
    draft.take("train_unit")


def _global_batch(draft: Draft) -> None:
    entry = draft.take("train_batch_size")
    if not entry:
        return
    ranks, passes = draft["num_nodes"] * draft["device_num_per_node"], draft["gradient_acc"]
    shares = ranks * passes
    sharers = f"{ranks} ranks" + (f" x {passes} passes" if passes > 1 else "")
    if entry.priority <= draft.priority("batch_size"):
        if entry.value != draft["batch_size"] * shares:
            draft.note_unused(entry, f"the global batch is {draft['batch_size']} x {sharers}")
    elif entry.value % shares:
        raise UserError(
            f"{entry.label} is {entry.value}, which {sharers} cannot share equally. "
            f"Give a multiple of {shares}, or batch_size, which is per rank."
        )
    else:
        draft.put("batch_size", entry.value // shares, entry)


def _margins(draft: Draft) -> None:
    if entry := draft.take("margin_list"):
        for key, margin in zip(LOSS_KEYS[1:], entry.value, strict=True):
            if entry.priority > draft.priority(key):
                draft.put(key, margin, entry)


def _batch_norm(draft: Draft) -> None:
    if entry := draft.take("bn_is_training"):
        draft.offer("freeze_bn", not entry.value, entry)


def _rec(draft: Draft) -> None:
    entry = draft.take("rec")
    if not entry or entry.value is None:
        return
    if entry.value == "synthetic":
        if entry.priority >= draft.priority("use_synthetic_data"):
            draft.put("use_synthetic_data", True, entry)
    elif draft["use_synthetic_data"] and entry.priority <= draft.priority("use_synthetic_data"):
        draft.note_unused(entry, "the data is synthetic")
    elif draft["ofrecord_path"] and not entry.on_command_line:
        draft.note_unused(entry, f"training reads ofrecord_path, {draft['ofrecord_path']}")
    elif draft["ofrecord_path"]:
        draft.offer("ofrecord_path", entry.value, entry)
    else:
        draft.put("ofrecord_path", entry.value, entry)


def _validation(draft: Draft) -> None:
    folder = draft.take("eval_ofrecord_path")
    overridden = draft.on_command_line("val_dataset_dir")
    if folder and folder.value and (folder.on_command_line or not overridden):
        if draft["val_dataset_dir"] != folder.value:
            draft.drop("val_dataset_dir", "eval_ofrecord_path beats it")
        draft.put("val_dataset_dir", folder.value, folder)
    switch = draft.take("do_validation_while_train")
    if switch and not switch.value and switch.priority >= draft.priority("val_targets"):
        draft.put("val_targets", (), switch)
    for name in OLD_SETS:
        entry = draft.take(f"{name}_dataset_dir")
        if entry and entry.value and name in draft["val_targets"]:
            targets = [entry.value if target == name else target for target in draft["val_targets"]]
            draft.put("val_targets", targets, entry)
        elif entry and entry.value:
            draft.note_unused(entry, f"{name} is not in val_targets")


def _nvprof(draft: Draft) -> None:
    _nvprof_range(draft)
    switch = draft.take("nvprof_on")
    if not switch:
        return
    if not switch.value:
        if switch.priority >= max(draft.priority("profile_start"), draft.priority("profile_stop")):
            draft.drop("profile_start", "nvprof_on is off")
            draft.drop("profile_stop", "nvprof_on is off")
    elif draft["profile_start"] is None and draft["profile_stop"] is None:
        draft.put("profile_start", _DEFAULT_TRACE[0], switch)
        draft.put("profile_stop", _DEFAULT_TRACE[1], switch)
        draft.put("profile_unit", "step", switch)


def _nvprof_range(draft: Draft) -> None:
    bounds = {
        (end, unit): entry
        for unit, word in (("step", "batch"), ("epoch", "epoch"))
        for end in ("start", "stop")
        if (entry := draft.take(f"nvprof_{end}_{word}"))
        and entry.value is not None
        and entry.value >= 0
    }
    if not bounds:
        return
    (_, unit), highest = max(bounds.items(), key=lambda bound: bound[1].priority)
    draft.offer("profile_unit", unit, highest)
    for (end, own_unit), entry in bounds.items():
        if own_unit == draft["profile_unit"]:
            draft.offer(f"profile_{end}", max(entry.value, 1), entry)
        elif own_unit != unit and entry.priority == highest.priority and entry.value > 1:
            raise UserError(
                f"{highest.label} and {entry.label} bound the trace in two units. "
                "Keep one; steps count from the start of the run."
            )
        else:
            draft.note_unused(entry, f"the trace is counted in {draft['profile_unit']}s")
