"""A folder of parts as a source."""

from pathlib import Path

from oneflow_face.data.datasets.dataset import Dataset
from oneflow_face.data.datasets.source import Source, pair_sets_in
from oneflow_face.data.formats.dataset_tables import read_name_map


def as_source(path: Path, dataset: Dataset) -> Source:
    return Source(
        path,
        "OFRecord",
        dataset.labels,
        lambda rows: list(map(dataset.read, rows.tolist())),
        dataset.locate,
        lengths=dataset.index.lengths,
        names=read_name_map(dataset.names_file) if dataset.names_file else None,
        pair_sets=pair_sets_in(dataset.root),
        part_counts=dataset.index.counts,
    )
