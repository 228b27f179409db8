"""Deciding whether a dataset's labels are the people that a checkpoint's centres were trained on.

Names decide where both sides have them, and so does the fingerprint of the same dataset. Otherwise
only the user knows, and says so with `same_labels`. A checkpoint records the fingerprint, and
`config.json` does not pass the answer on, so the answer holds for one dataset.
"""

import logging
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.class_names import (
    HeadClasses,
    Names,
    checked_names,
    rests_on_labels,
)
from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.errors import UserError
from oneflow_face.weights.checkpoint import Manifest

log = logging.getLogger(__name__)

_GROWTH = "start a new run with model_load_dir set to this one, and head_init=keep"


def decide_labels(
    same_labels: bool | None,
    head: HeadClasses,
    dataset: Images,
    labels: np.ndarray,
    *,
    resuming: bool,
) -> bool | None:
    """Return whether labels without names are the head's people, or None if names decide."""
    is_same_data = head.was_trained_on(dataset)
    if not rests_on_labels(head, dataset, labels):
        if same_labels is not None and not resuming:
            log.info("same_labels is not needed: it is clear who is who in %s.", dataset.path)
        return None
    if is_same_data and same_labels is False and not resuming:
        raise UserError(
            f"same_labels=False says that everyone in {dataset.path} is new, but {head.origin} "
            "was trained on that very dataset. Leave out same_labels, or check ofrecord_path."
        )
    if is_same_data or same_labels:
        return True
    if same_labels is False and not resuming:
        return False
    new = f"If all are new, {_GROWTH} and" if resuming else "If all are new, add"
    raise UserError(
        f"{dataset.path} is another dataset than {head.origin} was trained on, and names do not "
        "show whether its labels are the same people or others. If a label is the same person as "
        f"before, add same_labels=True. {new} same_labels=False."
    )


def resumed_names(
    same_labels: bool | None, checkpoint: Path, manifest: Manifest, dataset: OFRecordImages
) -> Names:
    """Return the class names of a head that never grew, or refuse to resume it on `dataset`."""
    if same_labels is False:
        raise UserError(
            f"same_labels=False adds classes, which resuming {checkpoint} cannot do. To take in "
            f"new people, {_GROWTH}."
        )
    names = checked_names(checkpoint, manifest, dataset, by_label=True)
    if dataset.fingerprint != manifest.fingerprint:
        head = HeadClasses.of(checkpoint, manifest, names)
        decide_labels(same_labels, head, dataset, count_labels(dataset.labels)[0], resuming=True)
    return names


def check_synthetic(same_labels: bool | None, checkpoint: Path, manifest: Manifest) -> None:
    """Refuse to train real people's centres on random images, unless the user insists."""
    if not (same_labels or manifest.fingerprint.startswith("synthetic")):
        raise UserError(
            f"{checkpoint} was trained on a dataset, and this job would train its centres on "
            "random images. Set use_synthetic_data=False, or same_labels=True to do that."
        )
