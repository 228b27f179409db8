"""Which of a head's classes a dataset's labels mean."""

import copy
import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.formats.dataset_folder import MANIFEST, NAME_MAP, read_name_map
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.run_files import run_of

log = logging.getLogger(__name__)

Names = Mapping[int, str]

_LABEL = re.compile(r"0|[1-9][0-9]{0,9}")
_AMBIGUOUS = -2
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
    file = run_of(checkpoint.resolve()) / NAME_MAP
    is_own = file.is_file() and file.resolve() != (dataset.root / NAME_MAP).resolve()
    if trained := is_own and read_name_map(file):
        check_names(trained, file, dataset)
    elif manifest.names:
        raise UserError(
            f"{dataset.path} has other class names than {checkpoint} was trained on. {_ADVICE}"
        )


def labelled_for(checkpoint: Path, manifest: Manifest, dataset: Images) -> Images:
    """The dataset with the head's class ids for labels. Only a head that grew has its own."""
    if not manifest.kept_classes:
        check_checkpoint_names(checkpoint, manifest, dataset)
        return dataset
    names = trained_names(checkpoint, manifest)
    return relabelled(dataset, known_ids(names, manifest.num_classes, checkpoint, dataset))


def relabelled(dataset: Images, ids: np.ndarray | None) -> Images:
    if ids is not None:
        dataset = copy.copy(dataset)
        dataset.labels, dataset.num_classes = ids[dataset.labels], int(ids.max()) + 1
        dataset.names = {}
    return dataset


def trained_names(checkpoint: Path, manifest: Manifest) -> Names:
    """The names of a checkpoint's classes, which its run keeps."""
    file = run_of(checkpoint.resolve()) / NAME_MAP
    names = (file.is_file() and read_name_map(file)) or {}
    if names_checksum(names) != manifest.names:
        # A dataset's own table is replaced whenever the dataset is converted again.
        if not names or file.with_name(MANIFEST).exists():
            raise UserError(
                f"the classes of {checkpoint} are matched by name, and {file} does not hold the "
                f"names that it was trained with. Put its run's {NAME_MAP} there."
            )
        log.warning("%s has changed since %s was saved, and is taken as it is.", file, checkpoint)
    return {label: name for label, name in names.items() if 0 <= label < manifest.num_classes}


def name_of(dataset: Images, label: int) -> str:
    return dataset.names.get(label, str(label))


def class_ids(
    trained: Names, num_classes: int, origin: Path, dataset: Images, labels: np.ndarray
) -> np.ndarray | None:
    """int32: the class of each of the dataset's `labels`, or -1. None if labels are class ids.

    Whoever has no name goes by their label, which is also what `convert` calls them.
    """
    names, used = dataset.names, labels.tolist() if trained or dataset.names else []
    if not used or (
        trained
        and trained.items() <= names.items()
        and all(label in trained or label >= num_classes for label in used)
    ):
        return None
    by_name: dict[str, int] = {}
    for label, name in trained.items():
        key = unicodedata.normalize("NFC", name)
        by_name[key] = _AMBIGUOUS if key in by_name else label
    ids = np.full(dataset.num_classes, -1, np.int32)
    for label in used:
        key = unicodedata.normalize("NFC", name_of(dataset, label))
        unnamed = _LABEL.fullmatch(key) and int(key) < num_classes and int(key) not in trained
        ids[label] = by_name.get(key, int(key) if unnamed else -1)
        if ids[label] == _AMBIGUOUS:
            raise UserError(
                f"several classes of {origin} or of {dataset.path} are called {key!r}, so they "
                f"cannot be matched by name. Give each its own name in {NAME_MAP}."
            )
        by_name[key] = _AMBIGUOUS
    if not names and ids.max() < 0:
        raise UserError(
            f"the classes of {origin} have names, and those of {dataset.path} have none, so they "
            f"may be the same people or others. Give the dataset a {NAME_MAP} with the columns "
            "label,name. For the same people, copy the run's."
        )
    return ids


def known_ids(trained: Names, num_classes: int, origin: Path, dataset: Images) -> np.ndarray | None:
    """`class_ids` for a top-1 set, in which everyone must have a class."""
    labels = count_labels(dataset.labels)[0]
    ids = class_ids(trained, num_classes, origin, dataset, labels)
    unknown = labels[labels >= num_classes if ids is None else ids[labels] < 0]
    if len(unknown):
        raise UserError(
            f"{dataset.path} has {name_of(dataset, unknown[0])!r}, for whom the head has no class. "
            "Top-1 needs the people that the model is trained on; for others, make a pair set "
            "with `pairs`."
        )
    return ids
