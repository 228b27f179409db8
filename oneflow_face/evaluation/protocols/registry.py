"""Which kind of set is at this path? Training, `eval`, `audit` and `pairs` all ask here."""

from pathlib import Path

from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Protocol
from oneflow_face.evaluation.protocols import (
    all_pairs,
    classification,
    identification,
    ijb,
    ten_fold,
    tinyface,
)

PROTOCOLS: tuple[Protocol, ...] = (
    ijb.IJB,
    tinyface.TINYFACE,
    ten_fold.NAMED_PAIR_SET,
    ten_fold.PAIR_SET,
    ten_fold.PAIR_LIST,
    classification.TOP_1,
    all_pairs.ALL_PAIRS,
)
"""The first that recognises a path scores it. The last recognises any path."""


def protocol_of(
    path: Path,
    *,
    reading: SourceOptions = DEFAULT_OPTIONS,
    val_protocol: str = "auto",
    gallery: Path | None = None,
) -> Protocol:
    found = next(each for each in PROTOCOLS if each.recognises(path, reading))
    if gallery is None:
        return all_pairs.ALL_PAIRS if found.labelled and val_protocol == "all-pairs" else found
    if found.own_gallery and path.samefile(gallery):
        return found.own_gallery
    for side, protocol in ((path, found), (gallery, protocol_of(gallery, reading=reading))):
        if not protocol.labelled:
            raise UserError(
                f"--gallery needs labelled images on both sides, and {side} is "
                f"{protocol.description}. TinyFace needs no --gallery, and IJB's is the IJB "
                "folder itself."
            )
    return identification.SEARCH
