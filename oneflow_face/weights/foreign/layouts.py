"""Recognise a state dict's maker from its keys. The maker implies the colours and the scaling."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.registry import IRESNET, RECOGNISED, VIT, VIT_PATCH
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.system.text import read_text
from oneflow_face.weights.foreign import ir_keys
from oneflow_face.weights.foreign.state_dict import (
    StateFile,
    find_prefix,
    for_rgb,
    identify,
    not_built_in,
)
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

_MAGFACE = {"bn_eps": 2e-5, "embedding_bn_eps": 2e-5, "input_mean": 0.0, "input_std": 255.0}
_MOST_YAML_BYTES = 1 << 20


@dataclass(frozen=True)
class _Layout:
    maker: str = ""
    colours: str | None = None
    """RGB or BGR, or None where the maker does not imply one."""
    known: dict[str, float] = field(default_factory=dict)
    """The fields of the spec that shapes cannot show."""


def read_layout(file: StateFile, source: ModelSource) -> tuple[ModelSpec, Weights]:
    """Return a spec and weights that take RGB, whichever order their maker trained on."""
    path, bgr, options = source.path, source.bgr, source.options
    prefix = find_prefix(file.tensors, [*RECOGNISED, ir_keys.MARKER], source)
    weights = file.under(prefix)
    _refuse_lookalikes(weights, source)
    layout = _layout(file, prefix, weights)
    if is_ir := ir_keys.MARKER in weights:
        weights = ir_keys.from_ir_keys(weights, source)
    spec, weights = identify(weights, source, **layout.known)
    if layout.maker == "CVLface" and (config := config_beside(path)):
        layout = replace(layout, colours=_colours_in(config, spec))
    if bgr and layout.colours == "RGB":
        raise UserError(
            f"the YAML file beside {path} says RGB. Change it, or leave out {options.bgr}."
        )
    colours = layout.colours or ("BGR" if bgr else "RGB")
    if layout.maker:
        scaling = f"(x - {spec.input_mean:g}) / {spec.input_std:g}"
        log.info("Reading %s as %s's, trained on %s as %s.", path, layout.maker, colours, scaling)
    elif is_ir and bgr is None:
        advice = (
            "First `export` the file to .safetensors, with --bgr if they are AdaFace's, or --rgb"
        )
        if options.rgb:
            advice = f"Add {options.bgr} if they are AdaFace's, or {options.rgb}"
        raise UserError(
            f"{path} has IR keys, but not the prefix that shows their maker, and so their colour "
            f"order. {advice} if they are CVLface's."
        )
    return spec, for_rgb(spec, weights) if colours == "BGR" else weights


def _refuse_lookalikes(weights: Weights, source: ModelSource) -> None:
    """Refuse other networks that share the marker key of one of ours."""
    patches = weights.get(VIT.first_conv)
    if patches is not None and patches.shape[-1] != VIT_PATCH:
        raise not_built_in(f"a patch-{patches.shape[-1]} ViT", source)
    if "layer1.0.conv3.weight" in weights:
        raise not_built_in("a ResNet with bottleneck blocks, as torchvision and timm have", source)
    if "layer1.0.bn2.weight" in weights and not any(".bn3." in key for key in weights):
        raise not_built_in(
            "a ResNet with two BatchNorms a block, as torchvision and timm have", source
        )


def _layout(file: StateFile, prefix: str, weights: Weights) -> _Layout:
    owners = [name for name in prefix.split(".") if name not in ("", "module", "state_dict")]
    if owners[-1:] == ["net"]:
        return _Layout("CVLface")
    if owners == ["model"] and ir_keys.MARKER in weights:
        return _Layout("AdaFace", "BGR")
    # Without its `arch` entry, MagFace is known by a learned last scale. arcface_torch's is 1.
    learned = "module." in prefix and np.any(weights.get("features.weight", 1) != 1)
    if owners == ["features"] and IRESNET.marker_key in weights and (file.has_arch or learned):
        return _Layout("MagFace", "BGR", _MAGFACE)
    return _Layout()


def config_beside(path: Path) -> Path | None:
    """Find CVLface's YAML file. It is named after the weights, unless users have renamed those."""
    places = (path.with_suffix(".yaml"), path.with_name("model.yaml"))
    return next((place for place in places if place.is_file()), None)


def _colours_in(config: Path, spec: ModelSpec) -> str | None:
    """Check the YAML file's sizes against the weights, and return its colour order."""
    given = _read_yaml(config)
    sizes = {"input_size": [3, spec.image_size, spec.image_size], "output_dim": spec.embedding_size}
    for key, size in sizes.items():
        found = given.get(key, size)
        if _texts(found) != _texts(size):
            raise UserError(
                f"{config} has another {key} than the weights beside it, whose is {size}. "
                "Put each model in a folder of its own, with its own YAML file."
            )
    colours = given.get("color_space")
    if colours not in (None, "RGB", "BGR"):
        raise UserError(f"{config}: color_space is neither RGB nor BGR. Correct it.")
    return colours


def _texts(value: object) -> list[str]:
    """Spell a value so that 3 equals '3'. Nested lists are skipped, as aliases can inflate them."""
    items = value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, int | str) else "" for item in items]


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    if path.stat().st_size > _MOST_YAML_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is not CVLface's model.yaml. Move it away.")
    try:
        given = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is not plain YAML ({cause}). Correct it.") from error
    if not isinstance(given, dict):
        raise UserError(f"{path} holds no keys, such as color_space. Copy it again.")
    return given
