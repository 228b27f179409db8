"""How much of a source may be missing before the rest is no longer the user's dataset."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.data.formats.image_folder import Skipped

log = logging.getLogger(__name__)

_SPARE_UNREADABLE = 10
"""Even a small folder may hold this many broken files, which are then listed."""
_SKIPPED_SHOWN = 10


def check_missing(
    missing: int, total: int, options: SourceOptions, problem: str, *, spare: int = 0
) -> None:
    """Refuse more than `max_missing` of the total, or than `spare` if that is more.

    `problem` says in whole sentences what is missing, and how to restore it.
    """
    if missing / total > options.max_missing and (missing > spare or not options.max_missing):
        enough = math.ceil(100 * missing / total) / 100
        raise UndecidedError(
            f"{problem} At most {100 * options.max_missing:g}% of a source may be missing; to use "
            f"what is there, add --max-missing {enough:g}."
        )


def check_readable(
    unreadable: Sequence[Skipped], total: int, source: Path, options: SourceOptions
) -> None:
    """Count the images that could not be read as missing."""
    if unreadable:
        problem = (
            f"{len(unreadable):,} of the {total:,} images of {source} cannot be read, such as "
            f"{unreadable[0].where} ({unreadable[0].reason}). Restore them."
        )
        check_missing(len(unreadable), total, options, problem, spare=_SPARE_UNREADABLE)


def check_faceless(
    faceless: int, total: int, source: Path, options: SourceOptions, spare: int = _SPARE_UNREADABLE
) -> None:
    """Count the photos in which a detector found no face as missing."""
    if faceless:
        problem = (
            f"No face was found in {faceless:,} of {total:,} photos of {source}, so the result "
            "would lack its hardest images. Check the photos, or try another --detector."
        )
        check_missing(faceless, total, options, problem, spare=spare)


def report_skipped(skipped: Sequence[Skipped], whole_list: str) -> None:
    """Name the first few. `whole_list` is a clause that says where to find the others."""
    for entry in skipped[:_SKIPPED_SHOWN]:
        log.warning("Skipped %s: %s", entry.where, entry.reason)
    if len(skipped) > _SKIPPED_SHOWN:
        log.warning(f"Skipped {len(skipped) - _SKIPPED_SHOWN:,} more; {whole_list}.")
