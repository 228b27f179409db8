"""What the user says of a model's input, where its file does not: the size and the scaling."""

import math
from dataclasses import dataclass, replace

from oneflow_face.errors import UserError
from oneflow_face.models.registry import OWN, network_named
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.weights.checkpoint import BACKBONE
from oneflow_face.weights.foreign.onnx_input import USUAL
from oneflow_face.weights.open import is_onnx, open_weights, records_colours
from oneflow_face.weights.source import ModelSource

_MOST_STD = 1e4


@dataclass(frozen=True)
class Scaling:
    """The network was trained on `(x - mean) / std`, for pixel values x of red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def equals(self, scalars: tuple[float, float] | None) -> bool:
        return {*zip(self.mean, self.std, strict=True)} == {scalars}


def parse_scaling(mean: str | None, std: str | None) -> Scaling | None:
    """Parse `--input-mean` and `--input-std`."""
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise UserError("--input-mean and --input-std describe one scaling. Give both.")
    means, stds = _per_colour("--input-mean", mean), _per_colour("--input-std", std)
    if not (min(means) >= 0 and max(means) <= 255 and min(stds) > 0 and max(stds) <= _MOST_STD):
        raise UserError(
            f"--input-mean {mean} --input-std {std} is no scaling of pixel values. Give means from "
            f"0 to 255, and stds from 1 to {_MOST_STD:g}."
        )
    if min(stds) < 1 or 0 < max(means) <= 1:
        advice = "Multiply the ones that are meant for x / 255 by 255."
        if max(means + stds) <= 1:
            whole = [as_text(tuple(255 * value for value in each)) for each in (means, stds)]
            advice = f"For x / 255, give --input-mean {whole[0]} --input-std {whole[1]}"
        raise UserError(
            "--input-mean and --input-std are in pixel values from 0 to 255, and "
            f"{mean} and {std} are too small for that. {advice}"
        )
    return Scaling(means, stds)


def _per_colour(option: str, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise UserError(f"{option} is {text!r}. Give one number, or three as R,G,B.")
    return values * (3 // len(values))


def as_text(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.8g}" for value in (values if len(set(values)) > 1 else values[:1]))


def open_described(
    source: ModelSource, image_size: int | None, scaling: Scaling | None
) -> tuple[ModelSpec, Weights]:
    """Open weights at `image_size`, and refuse an option that they contradict."""
    path, network = source.path, source.network
    like = None
    if image_size and network and network_named(network).family == OWN:
        like = ModelSpec(network, embedding_size=0, image_size=image_size)
    spec, weights = open_weights(source, like=like)
    # A file that records its colours is ours, or OneFlow's, and implies its scaling too.
    if scaling and (records_colours(path) or (spec.input_mean, spec.input_std) != USUAL):
        raise UserError(
            f"{path} is known to take (x - {spec.input_mean:g}) / {spec.input_std:g}. "
            "Leave out --input-mean and --input-std, which are for files that do not say."
        )
    if image_size in (None, spec.image_size):
        return spec, weights
    if is_onnx(path) or _records_size(source):
        raise UserError(f"{path} takes {spec.image_size} pixels. Leave out --image-size.")
    assert image_size is not None
    return replace(spec, image_size=image_size), weights


def _records_size(source: ModelSource) -> bool:
    path = source.path
    return (path / BACKBONE).is_file() if path.is_dir() else records_colours(path)
