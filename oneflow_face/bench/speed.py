"""The speed that `plan` turns into hours: a number, or what `bench` measured for the same job."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError
from oneflow_face.system.text import read_text

_MOST_BYTES = 1 << 20
_TIMED_KEYS = (
    "network",
    "image_size",
    "embedding_size",
    "num_classes",
    "sub_centres",
    "sample_rate",
    "head_optimizer",
    "head_storage",
)
_ADVICE = "Give --speed the whole job's images a second, or a file from `bench CONFIG --json`."


@dataclass(frozen=True)
class Speed:
    images_per_s: float
    """The speed of all ranks together."""
    source: str


def timed_job(settings: Settings) -> dict[str, Any]:
    """Return the fields by which a benchmark's result identifies its job."""
    keys = {key: getattr(settings, key) for key in _TIMED_KEYS}
    keys |= {"batch_size": settings.pass_batch, "gradient_acc": settings.passes}
    return keys | {"ranks": settings.world_size, "with_teacher": bool(settings.teacher)}


def read_speed(given: str, settings: Settings, device: str) -> Speed:
    try:
        speed = Speed(float(given), "as given")
    except ValueError:
        speed = _measured(Path(given).expanduser(), settings, device)
    if not 1e-6 < speed.images_per_s < math.inf:
        raise UserError(f"the speed is {speed.images_per_s:g}, which is not above 0. {_ADVICE}")
    return speed


def _measured(path: Path, settings: Settings, device: str) -> Speed:
    if not path.exists() or path.is_dir():
        raise UserError(f"{str(path)!r} is neither a number nor a file. {_ADVICE}")
    try:
        result = json.loads(read_text(path, _MOST_BYTES))
        part, images_per_s = result["part"], float(result["images_per_s"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise UserError(f"{path} holds no result of `bench`. {_ADVICE}") from None
    if part != "step":
        raise UserError(f"{path} times only the {part}. Run `bench` without --only.")
    # An older result names fewer keys.
    differences = [
        f"{key} is {result[key]} there and {value} here"
        for key, value in timed_job(settings).items()
        if result.get(key, value) != value
    ]
    # Only torch counts a GPU's memory, so only its results show where they ran.
    if backend_for(settings).loads_torch and (result.get("memory") == "GPU") != (device == "cuda"):
        differences.append("only one of them is on GPUs")
    if differences:
        raise UserError(
            f"{path} times another job: {', '.join(differences)}. Time this one, or give --speed "
            "your own estimate in images a second."
        )
    if result.get("simulated"):
        return Speed(images_per_s, "an upper bound, as bench simulated the other ranks")
    return Speed(images_per_s, "as bench measured it, without decoding")
