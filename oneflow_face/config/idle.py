"""Naming the keys that other settings leave without effect."""

import logging
from collections.abc import Iterator

from oneflow_face.config.draft import Draft
from oneflow_face.config.losses import LOSS_KEYS, LOSSES
from oneflow_face.config.settings import Settings

log = logging.getLogger(__name__)


def name_idle_keys(draft: Draft, settings: Settings) -> None:
    """One warning, for these and for the keys that the draft has already lost."""
    for why, keys in _idle(settings):
        for key in keys:
            if key in draft and draft[key] is not None:
                draft.remark(draft.entries[key], why)
    keys_by_reason: dict[str, list[str]] = {}
    for key, why in draft.without_effect.items():
        keys_by_reason.setdefault(why, []).append(key)
    if keys_by_reason:
        lines = [f"  {', '.join(keys)}: {why}" for why, keys in keys_by_reason.items()]
        log.warning("These keys have no effect:\n%s", "\n".join(lines))


def _idle(settings: Settings) -> Iterator[tuple[str, list[str]]]:
    """Each reason that holds, with the keys that it concerns."""
    if settings.aug_level == 0:
        yield "aug_level is 0", ["aug_strength"]
    if settings.freeze_bn and settings.sync_bn:
        yield "freeze_bn is on", ["sync_bn"]
    loss = LOSSES[settings.loss]
    others = [key for other in LOSSES.values() for key in other.keys]
    yield f"the loss is {settings.loss}", [k for k in others if k not in (*LOSS_KEYS, *loss.keys)]
    if loss.margin == "combined" and (settings.loss_m1, settings.loss_m2) == (1, 0):
        if settings.margin_warmup_epoch and not settings.loss_m3:
            yield f"{settings.loss} has no margin", ["margin_warmup_epoch"]
        yield f"{settings.loss} has no angular margin", ["margin_gradient"]
    if settings.optimizer == "adamw":
        yield "AdamW's decay is always decoupled", ["weight_decay_mode"]
    else:
        yield "the optimiser is SGD", ["adam_beta2", "adam_eps"]
    if settings.lr_schedule != "polynomial":
        yield f"lr_schedule is {settings.lr_schedule}", ["lr_power"]
    if settings.cudnn_conv_heuristic_search_algo and settings.cudnn_benchmark:
        yield "cudnn_conv_heuristic_search_algo beats it", ["cudnn_benchmark"]
    if not settings.val_targets:
        yield "val_targets is empty", ["val_every", "val_every_epochs"]
    if settings.use_synthetic_data:
        yield "the data is synthetic", ["stage_dir"]
    if settings.num_nodes == 1:
        yield "there is one node", ["ssh_user", "ssh_port", "ssh_options", "remote_python"]
    if settings.engine != "oneflow":
        switches = ["enable_fuse_model_update_ops", "enable_fuse_add_to_output"]
        yield "only the oneflow engine has this switch", switches
