"""Settling keys that speak about the same thing: the higher layer wins, and the loser is named."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oneflow_face.config.draft import Draft
from oneflow_face.config.legacy.translate import translate
from oneflow_face.config.losses import (
    LOSS_KEYS,
    LOSSES,
    NEED_COSINES,
    fixed_number,
    loss_named,
    true_name,
)
from oneflow_face.config.settings import Settings, head_lr_problem
from oneflow_face.errors import UserError
from oneflow_face.models.registry import NETWORKS

log = logging.getLogger(__name__)

_STEPS_AND_EPOCHS = (
    ("total_steps", "num_epoch"),
    ("lr_steps", "decay_epoch"),
    ("val_every", "val_every_epochs"),
    ("checkpoint_every", "checkpoint_every_epochs"),
)


def resolve(draft: Draft, origin: str, run_name: str | None = None) -> Settings:
    """The settings of a draft. Keys without effect are named in one warning."""
    translate(draft)
    for rule in (_units, _schedule, _scales, _head_rate, _backbone, _synthetic, _cosine_options):
        rule(draft)
    derived = _loss(draft) | _sampling(draft) | _precision(draft)
    derived["output"] = _output(draft, run_name or _run_name(draft, derived["loss"]))
    given = {key: entry.value for key, entry in draft.entries.items()}
    settings = Settings.checked(given | derived, f"In the settings from {origin}: ")
    _warn_of_unused_keys(draft, settings)
    if settings.host_held_secrets:
        log.warning(
            "%s holds a password, which others may read there. It is used but not saved, so "
            "set %s instead, also to resume.",
            draft.entries["sacred_mongo_host"].label,
            " and ".join(settings.secrets()),
        )
    return settings


def _units(draft: Draft) -> None:
    for steps, epochs in _STEPS_AND_EPOCHS:
        if draft.beats(epochs, steps):
            draft.take(steps)
        elif draft.beats(steps, epochs):
            if draft[steps] == ():
                draft.take(epochs)
        elif draft[steps] and draft[epochs]:
            draft.note_unused(draft.entries[epochs], f"{draft.entries[steps].spelling} beats it")


def _schedule(draft: Draft) -> None:
    why = f"lr_schedule is {draft['lr_schedule']}"
    if draft["lr_schedule"] != "step":
        for key in ("lr_steps", "decay_epoch", "scales"):
            if draft[key]:
                draft.drop(key, why)


def _scales(draft: Draft) -> None:
    """Scales that were written for other boundaries must not change convention by accident."""
    scales = draft["scales"]
    if not scales or draft.priority("scales") >= max(
        map(draft.priority, ("lr_steps", "decay_epoch"))
    ):
        return
    count = len(draft["lr_steps"] or draft["decay_epoch"])
    factors = scales[1:] if scales[0] == 1 else scales
    if len(factors) == count:
        return
    if count and not all(math.isclose(f, 0.1**i) for i, f in enumerate(factors, start=1)):
        raise UserError(
            f"{draft.entries['scales'].label} is for {len(factors)} boundaries, "
            f"but there are now {count}. Set scales as well."
        )
    draft.take("scales")


def _head_rate(draft: Draft) -> None:
    """Refuse a `head_lr` that a lower layer set for a rule whose rates have another scale."""
    if draft["head_lr"] is None:
        return
    meant_for = draft.value_at("head_optimizer", draft.priority("head_lr"))
    if problem := head_lr_problem(draft["head_lr"], meant_for, draft["head_optimizer"]):
        raise UserError(f"{draft.entries['head_lr'].where}: {problem}")


def _backbone(draft: Draft) -> None:
    """A file's options for other networks are passed over. Typed ones are left to be refused."""
    name = draft["network"]
    network = NETWORKS.get(name)
    takes_blocks = network and network.takes_blocks
    if draft["net_blocks"] and not takes_blocks and not draft.on_command_line("net_blocks"):
        draft.drop("net_blocks", "only y1 has them")
    if draft["fc_type"] and draft.beats("network", "fc_type"):
        if not (network and network.fc_type):
            draft.drop("fc_type", f"it was set for another network, and {name} has no choice")
        elif network.fc_type == "GDC" and draft["fc_type"] != "GDC":
            draft.drop("fc_type", f"it was set for another network, and {name} ends in GDC")


def _synthetic(draft: Draft) -> None:
    path_is_higher = draft.beats("ofrecord_path", "use_synthetic_data")
    if draft["use_synthetic_data"] and draft["ofrecord_path"] and path_is_higher:
        raise UserError(
            f"{draft.entries['ofrecord_path'].label} names a dataset, but "
            f"{draft.entries['use_synthetic_data'].label} asks for random images. Set "
            "use_synthetic_data=False to read the dataset, or True to leave it unread."
        )


def _cosine_options(draft: Draft) -> None:
    """Options for cosines give way to a higher `loss`. Others are left to be refused."""
    for key, off in NEED_COSINES.items():
        inherited = draft.beats("loss", key)
        if not loss_named(draft["loss"]).normalised and draft[key] != off and inherited:
            draft.drop(key, f"loss={draft['loss']} takes no cosines")


def _loss(draft: Draft) -> dict[str, Any]:
    """Naming a loss sets its four numbers. Those given at its layer or above then replace them."""
    name = draft["loss"]
    numbers = loss_named(name).defaults
    for key in LOSS_KEYS:
        if key not in draft or draft[key] == numbers[key]:
            continue
        if draft.beats("loss", key):
            draft.drop(key, f"loss={name} brings its own numbers")
        elif key in loss_named(name).keys:
            numbers[key] = draft[key]
        else:
            raise UserError(f"{draft.entries[key].label} is set, but {fixed_number(name)}")
    return {"loss": true_name(name, *(numbers[key] for key in LOSS_KEYS[1:])), **numbers}


def _sampling(draft: Draft) -> dict[str, Any]:
    unsampled = {"sample_rate": 1.0, "partial_fc": False}
    if draft["sample_rate"] == 1:
        if draft["partial_fc"] and not draft.beats("sample_rate", "partial_fc"):
            draft.drop("partial_fc", "sample_rate is 1")
        return unsampled
    if not draft["partial_fc"] and not draft.beats("sample_rate", "partial_fc"):
        draft.drop("sample_rate", "partial_fc is off")
        return unsampled
    asked = max(draft.priority("sample_rate"), draft.priority("partial_fc"))
    if not draft["model_parallel"] and draft.priority("model_parallel") > asked:
        for key in unsampled:
            draft.drop(key, "model_parallel is off, and only a split head is sampled")
        return unsampled
    if not draft["model_parallel"] and draft.priority("model_parallel") < asked:
        draft.drop("model_parallel", "a sampled head is always split")
    return {"partial_fc": True}


def _precision(draft: Draft) -> dict[str, Any]:
    if draft["fp16"] is None:
        return {}
    if draft.beats("fp16", "precision"):
        return {"precision": "auto" if draft["fp16"] else "fp32"}
    if draft["fp16"] == (draft["precision"] == "fp32"):
        draft.drop("fp16", f"precision is {draft['precision']}")
    return {}


def _run_name(draft: Draft, loss: str) -> str:
    dataset = "synthetic" if draft["use_synthetic_data"] else draft["dataset"]
    if not dataset and draft["ofrecord_path"]:
        folders = Path(draft["ofrecord_path"]).absolute().parts[1:]
        telling = [name for name in folders if name not in ("train", "ofrecord", "..")]
        dataset = telling[-1] if telling else None
    return "-".join(filter(None, (draft["network"], loss, dataset))).replace("/", "_")


def _output(draft: Draft, run_name: str) -> str:
    root = draft.take("models_root")
    if root and root.value:
        if not draft["output"] or root.priority > draft.priority("output"):
            return str(Path(root.value, run_name))
        draft.note_unused(root, "output names the run folder")
    return draft["output"] or str(Path("runs", run_name))


def _warn_of_unused_keys(draft: Draft, settings: Settings) -> None:
    """One warning, for these and for the keys that the draft has already lost."""
    for why, keys in _unused(settings):
        for key in keys:
            if key in draft and draft[key] is not None:
                draft.note_unused(draft.entries[key], why)
    keys_by_reason: dict[str, list[str]] = {}
    for key, why in draft.unused.items():
        keys_by_reason.setdefault(why, []).append(key)
    if keys_by_reason:
        lines = [f"  {', '.join(keys)}: {why}" for why, keys in keys_by_reason.items()]
        log.warning("These keys have no effect:\n%s", "\n".join(lines))


def _unused(settings: Settings) -> Iterator[tuple[str, list[str]]]:
    """Each reason that holds, with the keys that it concerns."""
    if settings.aug_level == 0:
        yield "aug_level is 0", ["aug_strength"]
    if settings.freeze_bn and settings.sync_bn:
        yield "freeze_bn is on", ["sync_bn"]
    loss = loss_named(settings.loss)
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
    if not (settings.resume or settings.head_init == "keep"):
        yield "no centres are resumed or kept", ["same_labels"]
    if not settings.resume:
        yield "the job does not resume", ["change_teacher"]
    if not settings.teacher:
        yield "there is no teacher", ["teacher_weight", "teacher_bgr"]
    if settings.lr_schedule != "polynomial":
        yield f"lr_schedule is {settings.lr_schedule}", ["lr_power"]
    if settings.cudnn_conv_heuristic_search_algo and settings.cudnn_benchmark:
        yield "cudnn_conv_heuristic_search_algo beats it", ["cudnn_benchmark"]
    if not settings.val_targets:
        yield "val_targets is empty", ["val_every", "val_every_epochs", "val_protocol"]
    if settings.use_synthetic_data:
        yield "the data is synthetic", ["stage_dir"]
    if settings.num_nodes == 1:
        yield "there is one node", ["ssh_user", "ssh_port", "ssh_options", "remote_python"]
    if settings.engine != "oneflow":
        switches = ["enable_fuse_model_update_ops", "enable_fuse_add_to_output"]
        yield "only the oneflow engine has this switch", switches
