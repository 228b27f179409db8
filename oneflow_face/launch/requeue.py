"""Refuse a requeued Slurm job that has come back without its run folder.

A job that saved on another node's disk looks like one that never saved, and would start again from
step 0. So a job marks its run folder as it starts, and looks for that mark after a requeue.
"""

import os
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.system.destination import check_output_folder
from oneflow_face.system.resources import file_system_of

_SHARED_FILE_SYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"}


def check_requeue(folder: Path) -> None:
    """Rank 0 calls this before any slow work, as Slurm may requeue the job at any time."""
    if not (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        return
    mark = folder / f".slurm-job-{job}"
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
    # On a shared disk, a missing mark only means that the job was requeued before it started.
    if requeued and not mark.exists() and file_system_of(folder) not in _SHARED_FILE_SYSTEMS:
        raise UserError(
            f"Slurm has requeued job {job}, but output={folder} on this node is not the run folder "
            "that the job had before, so its progress would be lost. Set output to a disk that all "
            "nodes share, copy any earlier run folder there, and submit the job again."
        )
    check_output_folder(folder).mkdir(parents=True, exist_ok=True)
    mark.touch()
