"""Whether a dataset's labels mean the people that a head was trained on."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_name_map
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.run_files import run_of

Names = Mapping[int, str]

_ADVICE = (
    "The head's centres would go to the wrong people. Use data with the labels that it was "
    "trained on; for other people, fine-tune with model_load_dir, or score a set from `pairs`."
)


def names_checksum(names: Names) -> str | None:
    return hashlib.sha256(json.dumps(sorted(names.items())).encode()).hexdigest() if names else None


def check_names(trained: Names, origin: Path, dataset: Images) -> None:
    """People may be missing, or join under unused labels, but no label may change hands."""
    vacated = {name: label for label, name in trained.items() if label not in dataset.names}
    for label, name in dataset.names.items():
        if trained.get(label, name) != name:
            change = f"label {label} is {trained[label]!r} in {origin}, but {name!r}"
        elif label not in trained and name in vacated:
            change = f"{name!r} has label {vacated[name]} in {origin}, but {label}"
        else:
            continue
        raise UserError(f"{change} in {dataset.path}. {_ADVICE}")


def check_checkpoint_names(checkpoint: Path, manifest: Manifest, dataset: Images) -> None:
    """By the run's copy of the names. Where it has none of its own, by their checksum."""
    now = names_checksum(dataset.names)
    if now in (None, manifest.names):
        return
    copy = run_of(checkpoint.resolve()) / NAME_MAP
    is_own = copy.is_file() and copy.resolve() != (dataset.root / NAME_MAP).resolve()
    if trained := is_own and read_name_map(copy):
        check_names(trained, copy, dataset)
    elif manifest.names:
        raise UserError(
            f"{dataset.path} has other class names than {checkpoint} was trained on. {_ADVICE}"
        )
