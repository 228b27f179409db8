"""Matching the people of a dataset to the classes of a trained head.

A name identifies a person in every dataset. A number does not, as each dataset counts from 0.
Whoever has no name goes by their label, which is also what `convert` calls them, so a name that is
only digits counts as a number.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages, parts_folder
from oneflow_face.data.datasets.people import is_number
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.formats.dataset_folder import MANIFEST, NAME_MAP, read_name_map
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.run_files import run_of

Names = Mapping[int, str]

_AMBIGUOUS = -2
_ADVICE = (
    "The head's centres would go to the wrong people. Use data with the labels that it was "
    "trained on; for other people, fine-tune with model_load_dir, or score a set from `pairs`."
)


@dataclass(frozen=True)
class HeadClasses:
    """The people whom the classes of a trained head stand for."""

    names: Names
    """The name of each class id that has one."""
    count: int
    origin: Path
    fingerprint: str
    """The fingerprint of the dataset that the head was last trained on."""
    labels_are_ids: bool
    """Whether that dataset's labels were the class ids. Only a head that grew has others."""

    @classmethod
    def of(cls, checkpoint: Path, manifest: Manifest, names: Names) -> "HeadClasses":
        grew_by_name = manifest.kept_classes and manifest.names
        return cls(
            names={key: name for key, name in names.items() if 0 <= key < manifest.num_classes},
            count=manifest.num_classes,
            origin=checkpoint,
            fingerprint=manifest.fingerprint,
            labels_are_ids=manifest.labels_are_ids or not grew_by_name,
        )

    def was_trained_on(self, dataset: Images) -> bool:
        return isinstance(dataset, OFRecordImages) and dataset.fingerprint == self.fingerprint


def names_checksum(names: Names) -> str | None:
    return hashlib.sha256(json.dumps(sorted(names.items())).encode()).hexdigest() if names else None


def names_file_of(checkpoint: Path) -> Path:
    return run_of(checkpoint.resolve()) / NAME_MAP


def name_of(names: Names, label: int) -> str:
    return unicodedata.normalize("NFC", names.get(label, str(label)))


def only_numbers(names: Iterable[str]) -> bool:
    return all(map(is_number, names))


def _may_be_one_person(first: str, second: str, label: int) -> bool:
    """Tell whether two names of a label agree. A name that repeats the label agrees with any."""
    telling = {name for name in (first, second) if name.lstrip("0") != str(label).lstrip("0")}
    return first == second or (len(telling) < 2 and not any(map(is_number, telling)))


def check_names(trained: Names, origin: Path, dataset: Images, *, by_label: bool = False) -> None:
    """Refuse a dataset in which a label has passed to another person.

    People may be missing, or join under unused labels. With `by_label`, a label may have a name on
    one side and only its number on the other.
    """
    vacated = {name_of(trained, label): label for label in trained if label not in dataset.names}
    for label in dataset.names:
        before, now = name_of(trained, label), name_of(dataset.names, label)
        if label not in trained:
            if now not in vacated:
                continue
            change = f"{now!r} has label {vacated[now]} in {origin}, but {label}"
        elif before == now or (by_label and _may_be_one_person(before, now, label)):
            continue
        else:
            change = f"label {label} is {before!r} in {origin}, but {now!r}"
        raise UserError(f"{change} in {dataset.path}. {_ADVICE}")


def checked_names(
    checkpoint: Path, manifest: Manifest, dataset: Images, *, by_label: bool = False
) -> Names:
    """Return the names of a head that never grew, and refuse a dataset that contradicts them.

    They are the run's copy. Where the run has none of its own, their checksum is compared.
    """
    now = names_checksum(dataset.names)
    if now == manifest.names:
        return dataset.names
    file = names_file_of(checkpoint)
    is_own = file.is_file() and file.resolve() != (dataset.root / NAME_MAP).resolve()
    if trained := is_own and read_name_map(file):
        check_names(trained, file, dataset, by_label=by_label)
    elif manifest.names and now:
        raise UserError(
            f"{dataset.path} has other class names than {checkpoint} was trained on. {_ADVICE}"
        )
    return trained or {}


def trained_classes(checkpoint: Path, manifest: Manifest, *, edited: bool = False) -> HeadClasses:
    """Read the names that a checkpoint's run keeps.

    Names may have been given to classes that had none. Any other change needs `edited`.
    """
    file = names_file_of(checkpoint)
    names = (file.is_file() and read_name_map(file)) or {}
    if names_checksum(names) != manifest.names:
        # A dataset's own table is replaced whenever the dataset is converted again.
        if not names or file.with_name(MANIFEST).exists():
            raise UserError(
                f"the classes of {checkpoint} are matched by name, and {file} does not hold the "
                f"names that it was trained with. Put its run's {NAME_MAP} there."
            )
        numbers = names_checksum({label: str(label) for label in names})
        if manifest.names not in (None, numbers) and not edited:
            raise UserError(
                f"{file} has changed since {checkpoint} was saved, so its centres could go to "
                "the wrong people. Restore that file or, if every label in it is still the same "
                "person, train with same_labels=True."
            )
    return HeadClasses.of(checkpoint, manifest, names)


def rests_on_labels(head: HeadClasses, dataset: Images, labels: np.ndarray) -> bool:
    """Tell whether matching the dataset's people to the head's classes needs their labels.

    It does when the names alone cannot tell which of the `labels` the head knows.
    """
    if not (head.names or dataset.names):
        return bool(labels[0] < head.count)
    classes = _ids_by_name(head)
    has_numbers = not head.names or any(map(is_number, head.names.values()))
    has_names = not only_numbers(head.names.values())
    for label in labels.tolist():
        name = name_of(dataset.names, label)
        if is_number(name):
            if has_names or name in classes or (head.labels_are_ids and label < head.count):
                return True
        elif has_numbers and name not in classes:
            return True
    return False


def class_ids(
    head: HeadClasses, dataset: Images, labels: np.ndarray, *, same_labels: bool
) -> np.ndarray | None:
    """Return the class id of each of the dataset's `labels` as int32, or -1 for a new person.

    None means that the labels are the class ids. `same_labels` lets a label stand in for a name
    that one side lacks.
    """
    if not (head.names or dataset.names):
        return None
    used, classes = labels.tolist(), _ids_by_name(head)
    extends_table = head.names and head.names.items() <= dataset.names.items()
    if extends_table and all(label in head.names or label >= head.count for label in used):
        return None

    def keeps_label(label: int) -> bool:
        before, now = name_of(head.names, label), name_of(dataset.names, label)
        if label < head.count and not _may_be_one_person(before, now, label):
            return False
        return classes.get(now, label) == label

    if same_labels and head.labels_are_ids and all(map(keeps_label, used)):
        return None
    ids, taken = np.full(dataset.num_classes, -1, np.int32), set[str]()
    for label in used:
        name = name_of(dataset.names, label)
        ids[label] = classes.get(name, -1)
        if ids[label] == _AMBIGUOUS or name in taken:
            raise UserError(
                f"several classes of {head.origin} or of {dataset.path} are called {name!r}, so "
                f"they cannot be matched by name. Give each its own name in {NAME_MAP}."
            )
        taken.add(name)
    if same_labels and ids.max() < 0 and not (only_numbers(taken) and any(map(is_number, classes))):
        raise UserError(
            f"the labels of {dataset.path} cannot be matched to the classes of {head.origin}, "
            f"which go by the names in that run's {NAME_MAP}. Give the dataset a {NAME_MAP} with "
            "the columns label,name and those names."
        )
    return ids


def _ids_by_name(head: HeadClasses) -> dict[str, int]:
    ids: dict[str, int] = {}
    for class_id in head.names:
        name = name_of(head.names, class_id)
        ids[name] = _AMBIGUOUS if name in ids else class_id
    unnamed = {str(each): each for each in range(head.count) if each not in head.names}
    return unnamed | ids


def labelled_for(checkpoint: Path, manifest: Manifest, dataset: Images) -> Images:
    """Return a top-1 set with the head's class ids for labels."""
    if not manifest.kept_classes:
        checked_names(checkpoint, manifest, dataset)
        return dataset
    return relabelled(dataset, known_ids(trained_classes(checkpoint, manifest), dataset))


def relabelled(dataset: Images, ids: np.ndarray | None) -> Images:
    if ids is None:
        return dataset
    view = ImagesView(dataset)
    view.labels, view.num_classes, view.names = ids[dataset.labels], int(ids.max()) + 1, {}
    return view


def known_ids(head: HeadClasses, dataset: Images) -> np.ndarray | None:
    """Return `class_ids` for a top-1 set of a head that grew. Everyone in it must have a class."""
    labels = count_labels(dataset.labels)[0]
    by_label = rests_on_labels(head, dataset, labels)
    one_numbering = only_numbers(head.names.values()) and only_numbers(dataset.names.values())
    if by_label and not (one_numbering or _is_own_split(head, dataset)):
        raise UserError(
            f"{dataset.path} is no split of the dataset that the head was last trained on, so its "
            f"labels may be the same people or others. Give it a {NAME_MAP} with the columns "
            "label,name and the names that the run's has."
        )
    ids = class_ids(head, dataset, labels, same_labels=by_label)
    unknown = labels[labels >= head.count if ids is None else ids[labels] < 0]
    if len(unknown):
        raise UserError(
            f"{dataset.path} has {name_of(dataset.names, unknown[0])!r}, for whom the head has no "
            "class. Top-1 needs the people that the model is trained on; for others, make a pair "
            "set with `pairs`."
        )
    return ids


def _is_own_split(head: HeadClasses, dataset: Images) -> bool:
    """Tell whether the head was last trained on the training parts that lie beside a set."""
    folder = parts_folder(dataset.root)
    return folder is not None and head.was_trained_on(OFRecordImages(folder))
