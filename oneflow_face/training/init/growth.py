"""`head_init=keep`: an earlier run's classes keep their ids, and new people follow them.

The kept rows are therefore read just as a resumed job reads its own, and one count separates them
from the new rows. The dataset's labels are translated into these class ids.
"""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from oneflow_face.config.settings import FineTuneSettings, Settings
from oneflow_face.data.datasets.class_names import (
    HeadClasses,
    Names,
    class_ids,
    is_number,
    name_of,
    names_file_of,
    trained_classes,
)
from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.formats.dataset_folder import NAME_MAP, write_name_map
from oneflow_face.distributed.group import Group
from oneflow_face.errors import UserError
from oneflow_face.system.destination import create_file
from oneflow_face.system.local_copy import origin_of
from oneflow_face.training.init.same_labels import decide_labels
from oneflow_face.weights.checkpoint import Manifest, read_manifest
from oneflow_face.weights.open import checkpoint_of, find_model
from oneflow_face.weights.run_files import run_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Growth:
    checkpoint: Path
    """The checkpoint that the head grows from or, on resuming, the one with the grown head."""
    manifest: Manifest
    num_classes: int
    ids: np.ndarray | None
    """int32: the class id of each label of the dataset. None if they are the same."""
    names: Names = field(default_factory=dict)
    """The name of each class id. Only rank 0 has this field and those after it."""
    images: np.ndarray | None = None
    """The number of images of each class, or None with synthetic data."""
    source: str = ""
    tables: list[Path] = field(default_factory=list)
    """The files that the names come from."""

    def classes(self, fingerprint: str) -> HeadClasses:
        """Describe the grown head's classes. `fingerprint` is that of the training set."""
        return HeadClasses(
            names=self.names,
            count=self.num_classes,
            origin=self.checkpoint,
            fingerprint=fingerprint,
            labels_are_ids=self.ids is None,
        )

    def write_names(self, path: Path) -> None:
        def row(label: int) -> tuple[int, str, str, int]:
            count = 0 if self.images is None else self.images.item(label)
            return label, self.names[label], self.source if count else "", count

        create_file(path, like=self.tables)
        write_name_map(path, map(row, sorted(self.names)))

    def log_counts(self) -> None:
        old, images = self.manifest.num_classes, self.images
        kept = old if images is None else np.count_nonzero(images[:old])
        log.info(
            f"The head grows from {old:,} classes to {self.num_classes:,}: {kept:,} kept, "
            f"{self.num_classes - old:,} new and {old - kept:,} absent, which stay as negatives."
        )


def find_growth(
    settings: Settings, dataset: Images | None, resumed: tuple[Path, Manifest] | None = None
) -> Growth:
    """Match the dataset's people to the classes of an earlier head.

    `dataset` is None with synthetic data. `resumed` is the checkpoint that the job resumes, if any.
    """
    checkpoint, manifest = resumed or _earlier_head(settings)
    if resumed:
        check_resumable(settings, checkpoint, manifest)
    head = trained_classes(checkpoint, manifest, edited=bool(settings.same_labels))
    tables = [names_file_of(checkpoint)] if head.names else []
    # `plan` gives a source unconverted, and so without the fingerprint that resuming compares.
    if dataset is None or (resumed and not isinstance(dataset, OFRecordImages)):
        count = max(head.count, settings.num_classes or 0)
        return Growth(checkpoint, manifest, count, ids=None, names=head.names, tables=tables)

    labels, counts = count_labels(dataset.labels)
    same = decide_labels(settings.same_labels, head, dataset, labels, resuming=bool(resumed))
    ids, names = _match_classes(head, dataset, labels, same)
    used = labels if ids is None else ids[labels]
    if resumed and used.max() >= head.count:
        raise UserError(
            f"{dataset.path} has {name_of(dataset.names, labels[used.argmax()])!r}, for whom "
            f"{checkpoint} has no class. To take in more people, start a new run with "
            "model_load_dir set to this one."
        )
    images = np.zeros(max(head.count, int(used.max()) + 1, settings.num_classes or 0), np.int32)
    images[used] = counts
    return Growth(
        checkpoint,
        manifest,
        num_classes=len(images),
        ids=None if np.array_equal(used, labels) else ids,
        names=names,
        images=images,
        source=origin_of(dataset.path),
        tables=[*tables, dataset.root / NAME_MAP] if dataset.names else tables,
    )


def _match_classes(
    head: HeadClasses, dataset: Images, labels: np.ndarray, same_labels: bool | None
) -> tuple[np.ndarray | None, Names]:
    """Return the class id of each label, as `Growth.ids` has it, and the grown head's names."""
    if head.was_trained_on(dataset) and head.labels_are_ids and not dataset.names:
        return None, head.names
    if same_labels is False and any(is_number(name_of(dataset.names, k)) for k in labels.tolist()):
        head = _rename_numbered_classes(head)
    ids = class_ids(head, dataset, labels, same_labels=bool(same_labels))
    if ids is not None:
        joining = labels[ids[labels] < 0]
        ids[joining] = np.arange(head.count, head.count + len(joining))
        new = {ids.item(label): name_of(dataset.names, label) for label in joining.tolist()}
        return ids, {**head.names, **new}
    if not (head.names or dataset.names):
        return None, {}
    # Labels are class ids, and each keeps the better of its two names.
    names = dict(head.names or {label: str(label) for label in range(head.count)})
    for label in {*labels.tolist(), *dataset.names}:
        name = dataset.names.get(label, str(label))
        if label not in names or (is_number(names[label]) and not is_number(name)):
            names[label] = name
    return None, names


def _rename_numbered_classes(head: HeadClasses) -> HeadClasses:
    """Name the numbered classes after their run, as the numbers now belong to new people."""
    run = run_of(head.origin).name
    names = (name_of(head.names, class_id) for class_id in range(head.count))
    renamed = (f"{name} in {run}" if is_number(name) else name for name in names)
    return replace(head, names=dict(enumerate(renamed)))


def broadcast_growth(growth: Growth | None, group: Group) -> Growth:
    """Broadcast rank 0's growth, so that no other rank needs the earlier run or any names."""
    path, fields, num_classes = group.broadcast_object(
        growth and (origin_of(growth.checkpoint), growth.manifest.model_dump(), growth.num_classes)
    )
    ids = broadcast_ids(growth.ids if growth else None, group)
    return growth or Growth(Path(path), Manifest.model_validate(fields), num_classes, ids)


def broadcast_ids(ids: np.ndarray | None, group: Group) -> np.ndarray | None:
    data = group.broadcast(b"" if ids is None else ids.tobytes())
    return np.frombuffer(data, np.int32) if data else None


def check_resumable(settings: FineTuneSettings, checkpoint: Path, manifest: Manifest) -> None:
    """Require `head_init=keep` exactly if the head grew, as its labels then need translating."""
    if manifest.kept_classes and settings.head_init != "keep":
        raise UserError(
            f"the head of {checkpoint} grew from an earlier run's. Resume it with head_init=keep, "
            "as the run's config.json has it."
        )
    if settings.head_init == "keep" and not manifest.kept_classes:
        raise UserError(
            f"this job would resume from {checkpoint}, whose head kept no centres. To go on with "
            "it, leave out head_init=keep. To grow it, give it as model_load_dir, with another "
            "output and without resume=True."
        )


def _earlier_head(settings: Settings) -> tuple[Path, Manifest]:
    if not (source := settings.model_load_dir):
        raise UserError("head_init=keep needs model_load_dir, the run whose centres are kept.")
    if not (checkpoint := checkpoint_of(find_model(source).path)):
        raise UserError(
            f"head_init=keep needs the centres of a checkpoint, and {source} has none. Give a run "
            "folder or one of its checkpoints, or use head_init=mean."
        )
    manifest = read_manifest(checkpoint)
    saved = {
        "embedding_size": manifest.embedding_size,
        "sub_centres": manifest.settings.get("sub_centres", 1),
    }
    for key, value in saved.items():
        if getattr(settings, key) != value:
            raise UserError(
                f"the centres of {checkpoint} have {key}={value}, and this job has "
                f"{getattr(settings, key)}. Set {key}={value} to keep them."
            )
    return checkpoint, manifest
