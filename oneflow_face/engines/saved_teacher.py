"""A checkpoint names its teacher by a checksum, so that a resumed job cannot lose it unnoticed."""

import logging

import numpy as np

from oneflow_face.engines.interface import Arrays
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

CHECKSUM = "torch.teacher_checksum"
"""The checksum's key in a checkpoint's optimiser state."""


def check_teacher(saved: Arrays, checksum: np.ndarray | None, *, may_change: bool) -> bool:
    """Return whether the saved state has the teacher with this checksum, or neither has one.

    A job may always gain a teacher, but needs `may_change` to lose or replace one.
    """
    if CHECKSUM not in saved:
        if checksum is not None:
            log.info("The checkpoint was trained with no teacher, and goes on with one.")
        return checksum is None
    if checksum is not None and np.array_equal(saved[CHECKSUM], checksum):
        return True
    now = "none" if checksum is None else "another one"
    if not may_change:
        raise UserError(
            f"the checkpoint was trained with a teacher, and this job has {now}. Set teacher to "
            "the model that the run had, or add change_teacher=True."
        )
    log.info("The checkpoint was trained with a teacher, and goes on with %s.", now)
    return False
