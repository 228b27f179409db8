"""Resolving keys that concern one thing: the higher layer wins, and a warning names the other."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oneflow_face.config.layers import LayeredConfig
from oneflow_face.config.legacy.translate import translate
from oneflow_face.config.losses import (
    LOSS_KEYS,
    LOSSES,
    NEED_COSINES,
    loss_named,
    name_for_margins,
    why_fixed,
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
_MUON_KEYS = ("muon_lr", "muon_weight_decay")


def resolve(config: LayeredConfig, origin: str, run_name: str | None = None) -> Settings:
    """Turn a layered config into checked settings, and warn once of the keys without effect."""
    translate(config)
    for rule in (_units, _schedule, _scales, _head_rate, _inherited_rates, _muon_rate):
        rule(config)
    for rule in (_backbone, _synthetic, _cosine_options):
        rule(config)
    derived = _loss(config) | _sampling(config) | _precision(config)
    derived["output"] = _output(config, run_name or _run_name(config, derived["loss"]))
    given = {key: entry.value for key, entry in config.entries.items()}
    settings = Settings.checked(given | derived, f"In the settings from {origin}: ")
    _warn_of_unused_keys(config, settings)
    if settings.host_held_secrets:
        log.warning(
            "%s holds a password, which others may read there. It is used but not saved, so "
            "set %s instead, also to resume.",
            config.entries["sacred_mongo_host"].label,
            " and ".join(settings.secrets()),
        )
    return settings


def _units(config: LayeredConfig) -> None:
    for steps, epochs in _STEPS_AND_EPOCHS:
        if config.beats(epochs, steps):
            config.pop(steps)
        elif config.beats(steps, epochs):
            if config[steps] == ():
                config.pop(epochs)
        elif config[steps] and config[epochs]:
            config.note_unused(config.entries[epochs], f"{config.entries[steps].spelling} beats it")


def _schedule(config: LayeredConfig) -> None:
    if config["lr_schedule"] != "step":
        for key in ("lr_steps", "decay_epoch", "scales"):
            if config[key]:
                config.drop(key, f"lr_schedule is {config['lr_schedule']}")


def _scales(config: LayeredConfig) -> None:
    """Drop or refuse `scales` from a lower layer, if a higher one changed the boundary count."""
    scales = config["scales"]
    if not scales or config.priority("scales") >= max(
        map(config.priority, ("lr_steps", "decay_epoch"))
    ):
        return
    count = len(config["lr_steps"] or config["decay_epoch"])
    factors = scales[1:] if scales[0] == 1 else scales
    if len(factors) == count:
        return
    if count and not all(math.isclose(f, 0.1**i) for i, f in enumerate(factors, start=1)):
        raise UserError(
            f"{config.entries['scales'].label} is for {len(factors)} boundaries, "
            f"but there are now {count}. Set scales as well."
        )
    config.pop("scales")


def _head_rate(config: LayeredConfig) -> None:
    """Refuse a `head_lr` that a lower layer set for a rule whose rates have another scale."""
    if config["head_lr"] is None:
        return
    meant_for = config.value_at("head_optimizer", config.priority("head_lr"))
    if problem := head_lr_problem(config["head_lr"], meant_for, config["head_optimizer"]):
        raise UserError(f"{config.entries['head_lr'].where}: {problem}")


def _inherited_rates(config: LayeredConfig) -> None:
    """Drop the rates that a lower layer chose for SGD if Muon now gets them, and the reverse."""
    keys = ["lr", "lr_reference_batch", *["head_lr"] * (config["head_optimizer"] == "same")]
    if config["optimizer"] == "muon":
        other, why = "sgd", "it was set for SGD, and Muon's defaults apply"
    elif config["optimizer"] == "sgd":
        other, why = "muon", "it was set for Muon, and SGD's defaults apply"
        keys.append("weight_decay")
    else:
        return
    for key in keys:
        if config[key] and config.value_at("optimizer", config.priority(key)) == other:
            config.drop(key, why)


def _muon_rate(config: LayeredConfig) -> None:
    """Refuse a new `lr` alone over a Muon recipe, as most weights would keep their old rate."""
    muon_priority = max(config.priority("optimizer"), config.priority("muon_lr"))
    if config["optimizer"] != "muon" or config.priority("lr") <= muon_priority:
        return
    lr = config.entries["lr"]
    if lr.value != config.value_at("lr", muon_priority):
        raise UserError(
            f"{lr.label} is only AdamW's rate under optimizer=muon, and the weight matrices follow "
            f"muon_lr={config['muon_lr']:g}. Set muon_lr as well."
        )


def _backbone(config: LayeredConfig) -> None:
    """Drop a file's options for another network. Those on the command line are refused later."""
    name = config["network"]
    network = NETWORKS.get(name)
    takes_blocks = network and network.takes_blocks
    if config["net_blocks"] and not takes_blocks and not config.on_command_line("net_blocks"):
        config.drop("net_blocks", "only y1 has them")
    if config["fc_type"] and config.beats("network", "fc_type"):
        if not (network and network.fc_type):
            config.drop("fc_type", f"it was set for another network, and {name} has no choice")
        elif network.fc_type == "GDC" and config["fc_type"] != "GDC":
            config.drop("fc_type", f"it was set for another network, and {name} ends in GDC")


def _synthetic(config: LayeredConfig) -> None:
    path_is_higher = config.beats("ofrecord_path", "use_synthetic_data")
    if config["use_synthetic_data"] and config["ofrecord_path"] and path_is_higher:
        raise UserError(
            f"{config.entries['ofrecord_path'].label} names a dataset, but "
            f"{config.entries['use_synthetic_data'].label} asks for random images. Set "
            "use_synthetic_data=False to read the dataset, or True to leave it unread."
        )


def _cosine_options(config: LayeredConfig) -> None:
    """Drop the options that need cosines, if a higher layer chose a loss without cosines."""
    for key, off in NEED_COSINES.items():
        inherited = config.beats("loss", key)
        if not loss_named(config["loss"]).normalised and config[key] != off and inherited:
            config.drop(key, f"loss={config['loss']} takes no cosines")


def _loss(config: LayeredConfig) -> dict[str, Any]:
    """Return the loss's scale and margins: its defaults, unless set at its layer or above."""
    name = config["loss"]
    numbers = loss_named(name).defaults
    for key in LOSS_KEYS:
        if key not in config or config[key] == numbers[key]:
            continue
        if config.beats("loss", key):
            config.drop(key, f"loss={name} brings its own numbers")
        elif key in loss_named(name).keys:
            numbers[key] = config[key]
        else:
            raise UserError(f"{config.entries[key].label} is set, but {why_fixed(name)}")
    name = name_for_margins(
        name, m1=numbers["loss_m1"], m2=numbers["loss_m2"], m3=numbers["loss_m3"]
    )
    return {"loss": name, **numbers}


def _sampling(config: LayeredConfig) -> dict[str, Any]:
    unsampled = {"sample_rate": 1.0, "partial_fc": False}
    if config["sample_rate"] == 1:
        if config["partial_fc"] and not config.beats("sample_rate", "partial_fc"):
            config.drop("partial_fc", "sample_rate is 1")
        return unsampled
    if not config["partial_fc"] and not config.beats("sample_rate", "partial_fc"):
        config.drop("sample_rate", "partial_fc is off")
        return unsampled
    asked = max(config.priority("sample_rate"), config.priority("partial_fc"))
    if not config["model_parallel"] and config.priority("model_parallel") > asked:
        for key in unsampled:
            config.drop(key, "model_parallel is off, and only a split head is sampled")
        return unsampled
    if not config["model_parallel"] and config.priority("model_parallel") < asked:
        config.drop("model_parallel", "a sampled head is always split")
    return {"partial_fc": True}


def _precision(config: LayeredConfig) -> dict[str, Any]:
    if config["fp16"] is None:
        return {}
    if config.beats("fp16", "precision"):
        return {"precision": "auto" if config["fp16"] else "fp32"}
    if config["fp16"] == (config["precision"] == "fp32"):
        config.drop("fp16", f"precision is {config['precision']}")
    return {}


def _run_name(config: LayeredConfig, loss: str) -> str:
    dataset = "synthetic" if config["use_synthetic_data"] else config["dataset"]
    if not dataset and config["ofrecord_path"]:
        folders = Path(config["ofrecord_path"]).absolute().parts[1:]
        telling = [name for name in folders if name not in ("train", "ofrecord", "..")]
        dataset = telling[-1] if telling else None
    return "-".join(filter(None, (config["network"], loss, dataset))).replace("/", "_")


def _output(config: LayeredConfig, run_name: str) -> str:
    root = config.pop("models_root")
    if root and root.value:
        if not config["output"] or root.priority > config.priority("output"):
            return str(Path(root.value, run_name))
        config.note_unused(root, "output names the run folder")
    return config["output"] or str(Path("runs", run_name))


def _warn_of_unused_keys(config: LayeredConfig, settings: Settings) -> None:
    """Name in one warning every key that was set but has no effect."""
    for why, keys in _unused(settings):
        for key in keys:
            if key in config and config[key] is not None:
                config.note_unused(config.entries[key], why)
    keys_by_reason: dict[str, list[str]] = {}
    for key, why in config.unused.items():
        keys_by_reason.setdefault(why, []).append(key)
    if keys_by_reason:
        lines = [f"  {', '.join(keys)}: {why}" for why, keys in keys_by_reason.items()]
        log.warning("These keys have no effect:\n%s", "\n".join(lines))


def _unused(settings: Settings) -> Iterator[tuple[str, list[str]]]:
    """Yield each reason why keys have no effect under these settings, with those keys."""
    if settings.aug_level == 0:
        yield "aug_level is 0", ["aug_strength"]
    if settings.passes != settings.gradient_acc:
        yield "global_batch_size decides the passes", ["gradient_acc"]
    if settings.freeze_bn:
        yield (
            "freeze_bn is on",
            [key for key in ("sync_bn", "refresh_bn") if getattr(settings, key)],
        )
    loss = loss_named(settings.loss)
    others = [key for other in LOSSES.values() for key in other.keys]
    yield f"the loss is {settings.loss}", [k for k in others if k not in (*LOSS_KEYS, *loss.keys)]
    if loss.margin == "combined" and (settings.loss_m1, settings.loss_m2) == (1, 0):
        if settings.margin_warmup_epoch and not settings.loss_m3:
            yield f"{settings.loss} has no margin", ["margin_warmup_epoch"]
        yield f"{settings.loss} has no angular margin", ["margin_gradient"]
    if settings.optimizer == "sgd":
        yield "the optimiser is SGD", ["adam_beta2", "adam_eps", *_MUON_KEYS]
    elif settings.optimizer == "adamw":
        yield "AdamW's decay is always decoupled", ["weight_decay_mode"]
        yield "the optimiser is AdamW", [*_MUON_KEYS]
    else:
        yield "Muon's decay is always decoupled", ["weight_decay_mode"]
    has_old_centres = settings.resume or settings.head_init == "keep"
    if not (has_old_centres or (settings.same_labels and settings.val_targets)):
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
        yield "the data is synthetic", ["stage_dir", "class_balance", "source_weights"]
    if settings.num_nodes == 1:
        yield "there is one node", ["ssh_user", "ssh_port", "ssh_options", "remote_python"]
