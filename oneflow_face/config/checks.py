"""The rules that tie settings to each other. Each yields a sentence for what is wrong."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oneflow_face.config.settings import Settings


def problems(settings: Settings) -> list[str]:
    rules = (_zoom, _backbone, _head, _schedule, _nodes, _profile)
    return [problem for rule in rules for problem in rule(settings)]


def _zoom(settings: Settings) -> Iterator[str]:
    low, high = settings.min_random_scale, settings.max_random_scale
    if low > high:
        yield f"min_random_scale={low:g} is above max_random_scale={high:g}. Raise the latter."


def _backbone(settings: Settings) -> Iterator[str]:
    if settings.cuda_graphs is True and settings.activation_checkpointing:
        yield "cuda_graphs cannot be combined with activation_checkpointing. Turn one off."
    if settings.net_blocks and min(settings.net_blocks) < 1:
        yield f"net_blocks is {list(settings.net_blocks)}. Give every stage at least one block."


def _head(settings: Settings) -> Iterator[str]:
    margins = (settings.loss_m1, settings.loss_m2, settings.loss_m3)
    if settings.loss in ("softmax", "adaface") and margins != (1, 0, 0):
        yield f"loss={settings.loss} takes no margins, but got {margins}. Use loss=combined."
    for key, off in (("sub_centres", 1), ("interclass_filtering_threshold", 0)):
        if settings.loss == "softmax" and getattr(settings, key) != off:
            yield f"{key} works on cosines, and loss=softmax has none. Use loss=nsoftmax."
    if settings.sample_rate < 1 and not settings.model_parallel:
        yield (
            f"sample_rate={settings.sample_rate:g} needs a split head, but model_parallel is off. "
            "Set model_parallel=1, or partial_fc=0."
        )


def _schedule(settings: Settings) -> Iterator[str]:
    for key in ("lr_steps", "decay_epoch"):
        bounds = getattr(settings, key)
        if any(a >= b for a, b in pairwise(bounds)) or any(bound < 0 for bound in bounds):
            yield f"{key} is {list(bounds)}. Give boundaries of 0 or more, in ascending order."
    key = "lr_steps" if settings.lr_steps else "decay_epoch"
    count, scales = len(getattr(settings, key)), settings.scales
    if any(scale <= 0 for scale in scales):
        yield f"scales is {list(scales)}. Every factor must be above 0."
    if settings.lr_schedule == "step" and scales and len(scales) not in (count, count + 1):
        yield (
            f"scales has {len(scales)} factors, but {key} has {count} boundaries. "
            f"Give {count}, or {count + 1} starting with 1.0."
        )


def _nodes(settings: Settings) -> Iterator[str]:
    if len(settings.node_ips) < settings.num_nodes:
        yield (
            f"num_nodes is {settings.num_nodes}, but node_ips lists {len(settings.node_ips)}. "
            "Give an address for every node."
        )
    names = [("node_ips", address) for address in settings.node_ips]
    if settings.ssh_user is not None:
        names.append(("ssh_user", settings.ssh_user))
    for key, name in names:
        # ssh would take a leading dash for an option.
        if name.split() != [name] or name.startswith("-") or not name.isprintable():
            yield f"{key} holds {name!r}. Give a name with no whitespace and no leading dash."


def _profile(settings: Settings) -> Iterator[str]:
    start, stop = settings.profile_start, settings.profile_stop
    if start is None and stop is not None:
        yield "profile_stop is set without profile_start. Set both."
    if start is not None and stop is not None and stop < start:
        yield f"profile_stop={stop} is before profile_start={start}. Swap them."
