"""Settling keys that speak about the same thing: the higher level wins, and the loser is named."""

import math
from pathlib import Path
from typing import Any

from oneflow_face.config.draft import Draft
from oneflow_face.config.idle import name_idle_keys
from oneflow_face.config.legacy.older import translate
from oneflow_face.config.losses import LOSS_KEYS, LOSSES, NEED_COSINES, fixed_number, true_name
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.models.registry import NETWORKS

_STEPS_AND_EPOCHS = (
    ("total_steps", "num_epoch"),
    ("lr_steps", "decay_epoch"),
    ("val_every", "val_every_epochs"),
    ("checkpoint_every", "checkpoint_every_epochs"),
)


def resolve(draft: Draft, origin: str, run_name: str | None = None) -> Settings:
    """The settings of a draft. Keys without effect are named in one warning."""
    translate(draft)
    for rule in (_units, _schedule, _scales, _backbone, _synthetic, _cosine_options):
        rule(draft)
    derived = _loss(draft) | _sampling(draft) | _precision(draft)
    derived["output"] = _output(draft, run_name or _run_name(draft, derived["loss"]))
    given = {key: entry.value for key, entry in draft.entries.items()}
    settings = Settings.checked(given | derived, f"In the settings from {origin}: ")
    name_idle_keys(draft, settings)
    return settings


def _units(draft: Draft) -> None:
    for steps, epochs in _STEPS_AND_EPOCHS:
        if draft.height(epochs) > draft.height(steps):
            draft.take(steps)
        elif draft.height(epochs) < draft.height(steps):
            if draft[steps] == ():
                draft.take(epochs)
        elif draft[steps] and draft[epochs]:
            draft.remark(draft.entries[epochs], f"{draft.entries[steps].spelling} beats it")


def _schedule(draft: Draft) -> None:
    why = f"lr_schedule is {draft['lr_schedule']}"
    if draft["lr_schedule"] != "step":
        for key in ("lr_steps", "decay_epoch", "scales"):
            if draft[key]:
                draft.drop(key, why)


def _scales(draft: Draft) -> None:
    """Scales that were written for other boundaries must not change convention by accident."""
    scales = draft["scales"]
    if not scales or draft.height("scales") >= max(map(draft.height, ("lr_steps", "decay_epoch"))):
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


def _backbone(draft: Draft) -> None:
    """A file's options for other networks are passed over. Typed ones are left to be refused."""
    name = draft["network"]
    network = NETWORKS.get(name)
    takes_blocks = network and network.takes_blocks
    if draft["net_blocks"] and not takes_blocks and draft.height("net_blocks") < draft.top:
        draft.drop("net_blocks", "only y1 has them")
    if draft["fc_type"] and draft.height("fc_type") < draft.height("network"):
        if not (network and network.fc_type):
            draft.drop("fc_type", f"it was set for another network, and {name} has no choice")
        elif network.fc_type == "GDC" and draft["fc_type"] != "GDC":
            draft.drop("fc_type", f"it was set for another network, and {name} ends in GDC")


def _synthetic(draft: Draft) -> None:
    path_is_higher = draft.height("ofrecord_path") > draft.height("use_synthetic_data")
    if draft["use_synthetic_data"] and draft["ofrecord_path"] and path_is_higher:
        draft.remark(draft.entries["ofrecord_path"], "use_synthetic_data is on")


def _cosine_options(draft: Draft) -> None:
    """Options for cosines give way to a higher `loss`. Others are left to be refused."""
    for key, off in NEED_COSINES.items():
        inherited = draft.height(key) < draft.height("loss")
        if not LOSSES[draft["loss"]].normalised and draft[key] != off and inherited:
            draft.drop(key, f"loss={draft['loss']} takes no cosines")


def _loss(draft: Draft) -> dict[str, Any]:
    """Naming a loss sets its four numbers. Those given at its level or above then replace them."""
    name = draft["loss"]
    numbers = LOSSES[name].defaults
    for key in LOSS_KEYS:
        if key not in draft or draft[key] == numbers[key]:
            continue
        if draft.height(key) < draft.height("loss"):
            draft.drop(key, f"loss={name} brings its own numbers")
        elif key in LOSSES[name].keys:
            numbers[key] = draft[key]
        else:
            raise UserError(f"{draft.entries[key].label} is set, but {fixed_number(name)}")
    return {"loss": true_name(name, *(numbers[key] for key in LOSS_KEYS[1:])), **numbers}


def _sampling(draft: Draft) -> dict[str, Any]:
    unsampled = {"sample_rate": 1.0, "partial_fc": False}
    if draft["sample_rate"] == 1:
        if draft["partial_fc"] and draft.height("partial_fc") >= draft.height("sample_rate"):
            draft.drop("partial_fc", "sample_rate is 1")
        return unsampled
    if not draft["partial_fc"] and draft.height("partial_fc") >= draft.height("sample_rate"):
        draft.drop("sample_rate", "partial_fc is off")
        return unsampled
    asked = max(draft.height("sample_rate"), draft.height("partial_fc"))
    if not draft["model_parallel"] and draft.height("model_parallel") > asked:
        for key in unsampled:
            draft.drop(key, "model_parallel is off, and only a split head is sampled")
        return unsampled
    if not draft["model_parallel"] and draft.height("model_parallel") < asked:
        draft.drop("model_parallel", "a sampled head is always split")
    return {"partial_fc": True}


def _precision(draft: Draft) -> dict[str, Any]:
    if draft["fp16"] is None:
        return {}
    if draft.height("fp16") > draft.height("precision"):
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
        if not draft["output"] or root.height > draft.height("output"):
            return str(Path(root.value, run_name))
        draft.remark(root, "output names the run folder")
    return draft["output"] or str(Path("runs", run_name))
