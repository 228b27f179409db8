"""A `.rec` file as a source. The records are the truth; the files beside them are checked."""

import logging
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.parts import OpenPart
from oneflow_face.data.datasets.source import Source, pair_sets_in
from oneflow_face.data.datasets.spans import read_spans
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_dataset_manifest
from oneflow_face.data.formats.dataset_tables import read_name_map
from oneflow_face.data.formats.recordio.records import EXACT_LABELS, read_sample
from oneflow_face.data.formats.recordio.scan import Records, scan_records
from oneflow_face.data.formats.recordio.sidecars import read_class_count, read_offsets
from oneflow_face.errors import UserError
from oneflow_face.system.progress import progress

log = logging.getLogger(__name__)


def open_recordio(path: Path) -> Source:
    with progress(f"Scanning {path}", path.stat().st_size) as advance:
        records = scan_records(path, advance)
    if not len(records.labels):
        raise UserError(f"{path} holds no images. Download or copy it again.")
    if (idx := path.with_suffix(".idx")).is_file():
        _check_idx(idx, path, records)
    _check_classes(path, int(records.labels.max()) + 1)
    opened = OpenPart(path)

    def read(rows: np.ndarray) -> list[bytes]:
        starts, heads = records.starts[rows], records.heads[rows]
        images = read_spans(opened.descriptor, starts + heads, records.lengths[rows], path)
        for row in np.flatnonzero(heads == 0):
            with path.open("rb") as file:
                images[row] = read_sample(file, int(starts[row]))[2]
        return images

    return Source(
        path,
        "RecordIO",
        records.labels,
        read,
        locate=lambda row: f"{path}, offset {records.starts[row]}",
        lengths=records.lengths,
        names=_names(path),
        pair_sets=pair_sets_in(path.parent),
        metadata_records=len(records.metadata),
    )


def _names(path: Path) -> dict[int, str] | None:
    # After a conversion into the source's own folder, the map there belongs to the parts.
    owners = read_dataset_manifest(path.parent).get("files", [path.name])
    name_map = path.with_name(NAME_MAP)
    return read_name_map(name_map) if path.name in owners and name_map.is_file() else None


def _check_idx(idx: Path, path: Path, records: Records) -> None:
    """The `.idx` is the only witness of a `.rec` that was cut between two records."""
    listed = read_offsets(idx)
    listed.sort()
    listed = listed[~_among(listed, records.metadata)]
    if np.array_equal(listed, records.starts):
        return
    strays = listed[~_among(listed, records.starts)]
    if len(strays):
        size = path.stat().st_size
        problem = (
            f"{path} ends at {size}. The .rec is truncated; download or copy it again"
            if strays[0] >= size
            else f"no record of {path} starts there. The .idx is damaged or belongs to another "
            "dataset; replace or remove it"
        )
        raise UserError(f"{idx} lists a record at offset {strays[0]}, but {problem}.")
    if unlisted := np.count_nonzero(~_among(records.starts, listed)):
        log.warning("%s leaves out %d images of %s. All are used.", idx, unlisted, path.name)


def _among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin` without its sorted copies of both arrays."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _check_classes(path: Path, classes: int) -> None:
    if classes > EXACT_LABELS + 1:
        log.warning(
            "%s has labels above %d, which float32 rounds: neighbouring people may share one.",
            *(path, EXACT_LABELS),
        )
    if not (facts := path.with_name("property")).is_file():
        return
    declared = read_class_count(facts)
    if declared is None:
        log.warning("%s has no line of classes,height,width. It is not used.", facts)
    elif declared != classes:
        log.warning(
            "%s declares %d classes, but the labels run to %d. The labels are used.",
            *(facts, declared, classes - 1),
        )
