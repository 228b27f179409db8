"""Turning the keys of `OlderKeys`, and what the earlier oneflow_face meant, into settings."""

from collections.abc import Mapping
from typing import Any

from oneflow_face.config.layers import LayeredConfig
from oneflow_face.config.legacy.arcface_torch import count_in_steps, replace_dali_aug
from oneflow_face.config.legacy.tracker_keys import settle_tracker_keys
from oneflow_face.config.losses import LOSS_KEYS
from oneflow_face.config.older_keys import OLD_SETS
from oneflow_face.errors import UserError

_ONEFLOW_FACE_KEYS = {"eval_ofrecord_path", "train_data_part_num", "part_name_suffix_length"}
# Each key becomes the first of its settings if it counts steps, and the second for epochs.
_IN_TRAIN_UNITS = {
    "train_iter": ("total_steps", "num_epoch"),
    "iter_num_in_snapshot": ("checkpoint_every", "checkpoint_every_epochs"),
    "validation_interval": ("val_every", "val_every_epochs"),
}
_DEFAULT_TRACE = (11, 20)


def translate(config: LayeredConfig) -> None:
    """Replace every older key but `wandb_key`, and `models_root`, which needs the run's name."""
    for rule in (_units, _global_batch, _margins, _batch_norm, _rec, _validation, _nvprof):
        rule(config)
    count_in_steps(config)
    replace_dali_aug(config)
    settle_tracker_keys(config)


def adjust_older_mobilefacenet(
    config: LayeredConfig, values: Mapping[str, Any], origin: str
) -> None:
    """Allow for the earlier oneflow_face, whose mbf was y1 and always ended in GDC."""
    older = _ONEFLOW_FACE_KEYS & values.keys() or str(values.get("warmup_epoch")) == "-1"
    if not older or "margin_list" in values or config["network"] not in ("mbf", "y1"):
        return
    if config["fc_type"] in ("E", "FC") and not config.on_command_line("fc_type"):
        config.drop("fc_type", "this file's MobileFaceNet ends in GDC")
    if config["network"] == "mbf" and not config.on_command_line("network"):
        raise UserError(
            f"{origin} looks like a file of the earlier oneflow_face, where mbf meant y1. Add "
            "network=y1 for that network, or network=mbf for arcface_torch's wider one."
        )


def _units(config: LayeredConfig) -> None:
    if not any(key in config for key in _IN_TRAIN_UNITS):
        config.drop("train_unit", "nothing is counted in it")
    for key, (steps, epochs) in _IN_TRAIN_UNITS.items():
        if entry := config.pop(key):
            config.put_if_higher(
                epochs if config["train_unit"] == "epoch" else steps, entry.value, entry
            )
    config.pop("train_unit")


def _global_batch(config: LayeredConfig) -> None:
    entry = config.pop("train_batch_size")
    if not entry:
        return
    ranks, passes = config["num_nodes"] * config["device_num_per_node"], config["gradient_acc"]
    shares = ranks * passes
    sharers = f"{ranks} ranks" + (f" x {passes} passes" if passes > 1 else "")
    if entry.priority <= config.priority("batch_size"):
        if entry.value != config["batch_size"] * shares:
            config.note_unused(entry, f"the global batch is {config['batch_size']} x {sharers}")
    elif entry.value % shares:
        raise UserError(
            f"{entry.label} is {entry.value}, which {sharers} cannot share equally. "
            f"Give a multiple of {shares}, or batch_size, which is per rank."
        )
    else:
        config.put("batch_size", entry.value // shares, entry)
        if entry.value > 1:  # torchrun or Slurm may start more ranks than the settings count.
            config.put_if_higher("global_batch_size", entry.value, entry)


def _margins(config: LayeredConfig) -> None:
    if entry := config.pop("margin_list"):
        for key, margin in zip(LOSS_KEYS[1:], entry.value, strict=True):
            if entry.priority > config.priority(key):
                config.put(key, margin, entry)


def _batch_norm(config: LayeredConfig) -> None:
    if entry := config.pop("bn_is_training"):
        config.put_if_higher("freeze_bn", not entry.value, entry)


def _rec(config: LayeredConfig) -> None:
    entry = config.pop("rec")
    if not entry or entry.value is None:
        return
    if entry.value == "synthetic":
        if entry.priority >= config.priority("use_synthetic_data"):
            config.put("use_synthetic_data", True, entry)
    elif config["use_synthetic_data"] and entry.priority <= config.priority("use_synthetic_data"):
        config.note_unused(entry, "the data is synthetic")
    elif config["ofrecord_path"] and not entry.on_command_line:
        config.note_unused(entry, f"training reads ofrecord_path, {config['ofrecord_path']}")
    elif config["ofrecord_path"]:
        config.put_if_higher("ofrecord_path", entry.value, entry)
    else:
        config.put("ofrecord_path", entry.value, entry)


def _validation(config: LayeredConfig) -> None:
    folder = config.pop("eval_ofrecord_path")
    overridden = config.on_command_line("val_dataset_dir")
    if folder and folder.value and (folder.on_command_line or not overridden):
        if config["val_dataset_dir"] != folder.value:
            config.drop("val_dataset_dir", "eval_ofrecord_path beats it")
        config.put("val_dataset_dir", folder.value, folder)
    switch = config.pop("do_validation_while_train")
    if switch and not switch.value and switch.priority >= config.priority("val_targets"):
        config.put("val_targets", (), switch)
    for name in OLD_SETS:
        entry = config.pop(f"{name}_dataset_dir")
        if entry and entry.value and name in config["val_targets"]:
            targets = [
                entry.value if target == name else target for target in config["val_targets"]
            ]
            config.put("val_targets", targets, entry)
        elif entry and entry.value:
            config.note_unused(entry, f"{name} is not in val_targets")


def _nvprof(config: LayeredConfig) -> None:
    _nvprof_range(config)
    switch = config.pop("nvprof_on")
    if not switch:
        return
    if not switch.value:
        if switch.priority >= max(
            config.priority("profile_start"), config.priority("profile_stop")
        ):
            config.drop("profile_start", "nvprof_on is off")
            config.drop("profile_stop", "nvprof_on is off")
    elif config["profile_start"] is None and config["profile_stop"] is None:
        config.put("profile_start", _DEFAULT_TRACE[0], switch)
        config.put("profile_stop", _DEFAULT_TRACE[1], switch)
        config.put("profile_unit", "step", switch)


def _nvprof_range(config: LayeredConfig) -> None:
    bounds = {
        (end, unit): entry
        for unit, word in (("step", "batch"), ("epoch", "epoch"))
        for end in ("start", "stop")
        if (entry := config.pop(f"nvprof_{end}_{word}"))
        and entry.value is not None
        and entry.value >= 0
    }
    if not bounds:
        return
    (_, unit), highest = max(bounds.items(), key=lambda bound: bound[1].priority)
    config.put_if_higher("profile_unit", unit, highest)
    for (end, own_unit), entry in bounds.items():
        if own_unit == config["profile_unit"]:
            config.put_if_higher(f"profile_{end}", max(entry.value, 1), entry)
        elif own_unit != unit and entry.priority == highest.priority and entry.value > 1:
            raise UserError(
                f"{highest.label} and {entry.label} bound the trace in two units. "
                "Keep one; steps count from the start of the run."
            )
        else:
            config.note_unused(entry, f"the trace is counted in {config['profile_unit']}s")
