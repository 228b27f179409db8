"""arcface_torch's `using_wandb` and `wandb_key`, and the tracker keys left without effect."""

import logging

from oneflow_face.config.layers import LayeredConfig
from oneflow_face.config.secrets import WANDB_KEY
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_DEFAULT_PROJECT = "oneflow-face"
_SHORTEST_KEY = 40
_PLACEHOLDERS = {"wandb_key": "X" * _SHORTEST_KEY, "wandb_entity": "entity"}


def settle_tracker_keys(config: LayeredConfig) -> None:
    """Leave `wandb_project` set only if W&B is on, and drop the keys of a tracker that is off."""
    why_off = _switch_wandb(config)
    for key, placeholder in _PLACEHOLDERS.items():
        if not config[key]:
            config.pop(key)
        elif config[key] == placeholder and not config.on_command_line(key):
            config.drop(key, why_off or "arcface_torch's placeholder is never used")
    _check_wandb_key(config, is_used=not why_off)
    if why_off:
        config.drop("wandb_key", why_off)
        config.drop("wandb_entity", why_off)
    if not config["mlflow_uri"] and "mlflow_experiment" in config:
        config.note_unused(config.entries["mlflow_experiment"], "mlflow_uri is not set")


def _switch_wandb(config: LayeredConfig) -> str | None:
    """Apply `using_wandb`, and say why W&B is off, if it is.

    A file's `wandb_project` may be a placeholder, so only the command line's overrides the switch.
    """
    switch = config.pop("using_wandb")
    overridden = config.on_command_line("wandb_project") and not (switch and switch.on_command_line)
    if switch and not overridden:
        if not switch.value:
            config.drop("wandb_project", "using_wandb is off")
            return "using_wandb is off"
        if not config["wandb_project"]:
            config.put("wandb_project", _DEFAULT_PROJECT, switch)
    return None if config["wandb_project"] else "wandb_project is not set"


def _check_wandb_key(config: LayeredConfig, *, is_used: bool) -> None:
    entry = config.entries.get("wandb_key")
    if not entry:
        return
    # A real key leaks from a command line, or from the script of `plan --sbatch`, even if unused.
    if entry.on_command_line and (is_used or len(entry.value) >= _SHORTEST_KEY):
        raise UserError(
            "wandb_key is a secret, and the process list shows a command line to every user of "
            f"this machine. Leave it out, and set {WANDB_KEY}."
        )
    if is_used:
        log.warning(
            "%s is a secret, which others may read there. It is used but not saved, so set %s "
            "instead, also to resume.",
            entry.label,
            WANDB_KEY,
        )
